// Shows what a model's plan predicts, and asks for the plan of a model that is not loaded.

import { callOwn } from "./api.js";
import { byId, element, setChildren } from "./dom.js";
import { chosenModel } from "./models.js";

let preview = {}; // the last plan that was asked for, as { name, plan, error }. It has neither while it is pending.

export function startPlan() {
  byId("show-plan").onclick = async () => {
    const asked = (preview = { name: chosenModel() });
    byId("show-plan").disabled = true;
    try {
      asked.plan = await callOwn("plan", asked.name);
    } catch (error) {
      asked.error = error.message;
    }
    byId("show-plan").disabled = false;
  };
}

/** Draws the text of a model's plan, and returns its entry in /status with the plan that was asked for, if any. */
export function withPlanShown(model) {
  const isLoaded = !["unloaded", "stopped"].includes(model.state);
  if (isLoaded && preview.name === model.name) preview = {};
  const asked = preview.name === model.name ? preview : null;
  const plan = asked ? asked.plan : model.plan;
  const lines = plan ? describe(plan) : [];
  if (asked && !plan) lines.push(asked.error ?? "Planning. The first time, that includes timing the devices.");
  setChildren(byId("plan"), lines.map((line) => element("li", { className: asked?.error ? "error" : "" }, line)));
  byId("show-plan").hidden = isLoaded;
  return asked?.plan ? { ...model, plan, isPreview: true } : model;
}

function describe({ parallel, predicted, notes }) {
  const lines = [parallel === 1 ? "One request runs at a time." : `Up to ${parallel} requests run at once.`];
  if (predicted) {
    const { decode_tokens_per_s: decode, prefill_tokens_per_s: prefill } = predicted;
    lines.push(`It should write ${decode.toFixed(1)} tokens a second, and read ${Math.round(prefill)}.`);
  }
  return [...lines, ...notes];
}
