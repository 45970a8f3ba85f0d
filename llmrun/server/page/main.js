// Starts the page: polls /status, reports what changes in it, and wires the controls.

import { call } from "./api.js";
import { startChat } from "./chat.js";
import { drawCluster, formatSize } from "./cluster.js";
import { byId, element, setText } from "./dom.js";

const POLL_MS = 500;
const SPEED_WINDOW_MS = 3000; // over which tokens are counted
const MAX_EVENTS = 50;

let samples = []; // the chosen model's statuses within the window, oldest first, as { at, model }

/** Adds a line to the top of the list of events. */
function report(text, className = "") {
  const time = element("time", {}, new Date().toLocaleTimeString("en-GB"));
  byId("events").prepend(element("li", { className }, time, text));
  byId("events").children[MAX_EVENTS]?.remove();
}

/** Reports what has happened between two statuses of one model. */
function reportChanges(before, now) {
  for (const worker of now.workers) {
    const wasAway = before.workers.find((each) => each.name === worker.name)?.state === "away";
    const isAway = worker.state === "away";
    if (isAway && !wasAway) report(worker.error, "error");
    if (wasAway && !isAway) report(`${worker.name} is back.`);
  }
  if (now.recoveries > before.recoveries) report("Failover: open requests go on in a new engine.", "error");
  // A whole reload may fall between two polls, and then only the engine's process id tells of it.
  const hasJustLoaded = now.state === "ready" && (before.state !== "ready" || now.pid !== before.pid);
  if (hasJustLoaded) {
    const holders = now.plan.devices.filter((each) => each.blocks).map((each) => `${each.name} ${each.blocks}`);
    report(`Ready. Blocks: ${holders.join(", ")}.`);
  } else if (now.state !== before.state && now.state !== "recovering") {
    report(`The model is ${now.state}.`);
  }
}

/** Lists the models in the menu if they have changed. It keeps the user's choice, or else picks a loaded one. */
function updateModelMenu(models) {
  const select = byId("model");
  const names = models.map((each) => each.name);
  const listed = [...select.options].map((each) => each.value);
  if (names.join("\n") === listed.join("\n")) return;
  const chosen = models.find((each) => each.name === select.value) ?? models.find((each) => each.state !== "unloaded");
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen?.name)));
}

/** Returns the speed within the window, without any idle time at its start. It is NaN if no token was written. */
function tokensPerSecond() {
  const tokens = (sample) => sample.model.completion_tokens;
  const first = samples.findLast((each) => tokens(each) === tokens(samples[0]));
  const last = samples.at(-1);
  return (1000 * (tokens(last) - tokens(first))) / (last.at - first.at);
}

async function refresh() {
  try {
    const response = await call("status");
    const { models } = await response.json();
    updateModelMenu(models);
    const model = models.find((each) => each.name === byId("model").value);
    if (!model) throw new Error("There is no model yet. Fetch one with `llmrun pull smollm2:360m`.");
    samples = samples.filter((each) => each.model.name === model.name);
    if (samples.length) reportChanges(samples.at(-1).model, model);
    const now = performance.now();
    samples = samples.filter((each) => now - each.at < SPEED_WINDOW_MS);
    samples.push({ at: now, model });
    drawCluster(model, tokensPerSecond());
  } catch (error) {
    setText(byId("trouble"), error.message);
    setText(byId("state"), "");
  }
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

/** Calls a control's route for the chosen model, and reports the outcome. */
async function runControl(route) {
  try {
    const response = await call(route, { model: byId("model").value });
    const { message, freed_bytes } = await response.json();
    report(freed_bytes ? `${message} That freed ${formatSize(freed_bytes)}.` : message);
  } catch (error) {
    report(error.message, "error");
  }
}

byId("controls").onclick = ({ target }) => {
  if (target.dataset.route) runControl(target.dataset.route);
};
startChat();
poll();
