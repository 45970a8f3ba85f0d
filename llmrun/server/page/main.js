// Starts the page, polls /status, and reports what changes in it.

import { OfflineError, call } from "./api.js";
import { startChat } from "./chat.js";
import { drawCluster, drawNoModel } from "./cluster.js";
import { report, startControls } from "./controls.js";
import { startConversations } from "./conversations.js";
import { byId, setText } from "./dom.js";
import { chosenModel, startModels, updateModels } from "./models.js";
import { startPlan, withPlanShown } from "./plan.js";
import { startPull } from "./pull.js";

const POLL_MS = 500;
const ANSWER_MS = 4000; // after which the server counts as offline
const WINDOW_MS = 3000; // over which tokens and workers' times are counted

let samples = []; // the chosen model's statuses within the window, oldest first, as { at, model }

/** Reports what has happened between two statuses of one model. */
function reportChanges(before, now) {
  for (const worker of now.workers) {
    const wasAway = before.workers.find((each) => each.name === worker.name)?.state === "away";
    const isAway = worker.state === "away";
    if (isAway && !wasAway) report(worker.error, worker.paused ? "" : "error");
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

/** Returns the speed within the window, without any idle time at its start. It is NaN if no token was written. */
function tokensPerSecond() {
  const tokens = (sample) => sample.model.completion_tokens;
  const first = samples.findLast((each) => tokens(each) === tokens(samples[0]));
  const last = samples.at(-1);
  return (1000 * (tokens(last) - tokens(first))) / (last.at - first.at);
}

/** Returns the share of the window that a worker has spent on the model. A long step counts when it ends. */
function busyShare(name) {
  const busyMs = (sample) => 1000 * (sample.model.workers.find((each) => each.name === name)?.busy_s ?? 0);
  const first = samples[0];
  const last = samples.at(-1);
  return Math.min(1, Math.max(0, (busyMs(last) - busyMs(first)) / (last.at - first.at) || 0));
}

async function refresh() {
  const response = await call("status", null, { timeoutMs: ANSWER_MS });
  const { models, default: defaultName, presets_error } = await response.json();
  await updateModels(models, defaultName);
  setText(byId("presets-error"), presets_error ? `The last edit of the presets is not in use. ${presets_error}` : "");
  const model = models.find((each) => each.name === chosenModel());
  if (!model) {
    drawNoModel("", models.length ? "Choose another model." : "There is no model yet. Pull one below.");
    return;
  }
  samples = samples.filter((each) => each.model.name === model.name);
  if (samples.length) reportChanges(samples.at(-1).model, model);
  const now = performance.now();
  samples = samples.filter((each) => now - each.at < WINDOW_MS);
  samples.push({ at: now, model });
  drawCluster(withPlanShown(model), tokensPerSecond(), busyShare);
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    samples = [];
    drawNoModel("offline", error instanceof OfflineError ? `${error.message} The page keeps trying.` : error.message);
  }
  setTimeout(poll, POLL_MS);
}

startModels();
startChat();
startControls();
startPlan();
startPull();
await startConversations();
poll();
