// Follows /status, reports what changes in it, and wires the controls.

import { call } from "./api.js";
import { startChat } from "./chat.js";
import { drawCluster, size } from "./cluster.js";
import { byId, element, setText } from "./dom.js";

const POLL_MS = 500;
const SPEED_MS = 3000; // over which tokens are counted
const MOST_EVENTS = 50;

let history = []; // of the chosen model: { at, model }

function report(text, className = "") {
  const time = element("time", {}, new Date().toLocaleTimeString("en-GB"));
  byId("events").prepend(element("li", { className }, time, text));
  byId("events").children[MOST_EVENTS]?.remove();
}

function reportChanges(before, now) {
  for (const { name, state, error } of now.workers) {
    const was = before.workers.find((each) => each.name === name)?.state;
    if (state === "away" && was !== "away") report(error, "error");
    else if (state !== "away" && was === "away") report(`${name} is back.`);
  }
  if (now.recoveries > before.recoveries) report("Failover: open requests go on in a new engine.", "error");
  if (now.state === "ready" && now.pid !== (before.state === "ready" && before.pid)) {
    const holders = now.plan.devices.filter((each) => each.blocks).map((each) => `${each.name} ${each.blocks}`);
    report(`Ready. Blocks: ${holders.join(", ")}.`);
  } else if (now.state !== before.state && now.state !== "recovering") {
    report(`The model is ${now.state}.`);
  }
}

function offer(models) {
  const select = byId("model");
  if (models.map((each) => each.name).join("\n") === [...select.options].map((each) => each.value).join("\n")) return;
  const chosen = models.find((each) => each.name === select.value) ?? models.find((each) => each.state !== "unloaded");
  select.replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === chosen?.name)));
}

async function refresh() {
  try {
    const { models } = await (await call("status")).json();
    offer(models);
    const model = models.find((each) => each.name === byId("model").value);
    if (!model) throw new Error("There is no model yet. Fetch one with `llmrun pull smollm2:360m`.");
    history = history.filter((each) => each.model.name === model.name);
    if (history.length) reportChanges(history.at(-1).model, model);
    const at = performance.now();
    history = [...history.filter((each) => at - each.at < SPEED_MS), { at, model }];
    const first = history.findLast((each) => each.model.completion_tokens === history[0].model.completion_tokens);
    drawCluster(model, (1000 * (model.completion_tokens - first.model.completion_tokens)) / (at - first.at));
  } catch (error) {
    setText(byId("trouble"), error.message);
    setText(byId("state"), "");
  }
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

byId("controls").onclick = async ({ target }) => {
  if (!target.dataset.route) return;
  try {
    const { message, freed_bytes } = await (await call(target.dataset.route, { model: byId("model").value })).json();
    report(freed_bytes ? `${message} That freed ${size(freed_bytes)}.` : message);
  } catch (error) {
    report(error.message, "error");
  }
};

startChat();
poll();
