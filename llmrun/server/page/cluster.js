// Draws one model's entry in /status: its figures, where its blocks sit, and what each device holds.

import { byId, element, setChildren, setText } from "./dom.js";

// Each name is both a label and a class in style.css.
const MEMORY_FIELDS = { weights: "weights_bytes", KV: "kv_bytes", compute: "compute_bytes", projector: "projector_bytes" };
const COLOUR_COUNT = 6; // of the classes colour-N in style.css
const MIB = 2 ** 20;
const GIB = 2 ** 30;

export function formatSize(bytes) {
  return bytes >= GIB ? `${(bytes / GIB).toFixed(1)} GiB` : `${Math.round(bytes / MIB)} MiB`;
}

export function drawCluster(model, tokensPerSecond) {
  drawState(model);
  drawFigures(model, tokensPerSecond);
  drawPlacement(model);
  byId("cluster").classList.toggle("stale", model.state !== "ready");
}

function drawState(model) {
  const state = model.paused ? "paused" : model.state;
  setText(byId("state"), state);
  byId("state").dataset.state = state;
  setText(byId("trouble"), model.error ?? "");
  setText(byId("pause"), model.paused ? "Resume" : "Pause");
  byId("pause").dataset.route = model.paused ? "continue_generation" : "pause_generation";
}

function drawFigures(model, tokensPerSecond) {
  const figures = {
    "Tokens/s": tokensPerSecond ? tokensPerSecond.toFixed(1) : "–",
    Requests: model.requests,
    "Cache hits": percent(model.cached_tokens, model.prompt_tokens),
    "Drafts taken": percent(model.draft_tokens_accepted, model.draft_tokens),
    Context: model.plan?.context.toLocaleString("en") ?? "–",
    Failovers: model.recoveries,
  };
  const figure = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, String(value)));
  setChildren(byId("figures"), Object.entries(figures).map(figure));
}

function drawPlacement(model) {
  const devices = plannedDevices(model);
  const unusedWorkers = model.workers.filter((worker) => !devices.some((device) => device.worker === worker));
  const cards = [
    ...devices.map((device) => deviceCard(device, model)),
    ...unusedWorkers.map((worker) => unusedWorkerCard(worker, model)),
  ];
  if (!cards.length) {
    cards.push(element("li", {}, model.state === "unloaded" ? "It is loaded by its first request." : "No plan yet."));
  }
  setChildren(byId("devices"), cards);
  setChildren(byId("blocks"), devices.filter((device) => device.blocks).map(blockSegment));
}

/** Returns the plan's devices, each with the range of its blocks, its colour, and its worker if it has one. */
function plannedDevices({ plan, workers }) {
  let firstBlock = 0;
  return (plan?.devices ?? []).map((device, index) => {
    const worker = workers.find(({ name }) => device.name === name || device.name.startsWith(`${name}/`));
    const range = device.blocks > 1 ? `${firstBlock}–${firstBlock + device.blocks - 1}` : `${firstBlock}`;
    const colour = worker?.state === "away" ? "away" : `colour-${index % COLOUR_COUNT}`;
    firstBlock += device.blocks;
    return { ...device, worker, range, colour };
  });
}

function blockSegment(device) {
  const node = element("div", { className: device.colour }, `${device.name} ${device.range}`);
  node.style.flexGrow = device.blocks;
  return node;
}

function deviceCard(device, model) {
  const parts = heldMemory(device, model);
  const usedBytes = parts.reduce((sum, { bytes }) => sum + bytes, 0);
  const bar = parts.map(({ name, bytes }) => {
    const node = element("span", { className: name });
    node.style.width = `${(100 * bytes) / Math.max(1, usedBytes, device.budget_bytes)}%`;
    return node;
  });
  const legend = parts.map(({ name, bytes }) => element("span", { className: name }, `${name} ${formatSize(bytes)}`));
  const facts = [describeLayers(device), `${formatSize(usedBytes)} of ${formatSize(device.budget_bytes)}`];
  if (device.name in model.progress) facts.push(describeProgress(model.progress[device.name]));
  return element(
    "li",
    { className: device.colour },
    cardTitle(device.name, device.worker),
    element("p", {}, facts.join("; ")),
    element("div", { className: "bar" }, bar),
    element("p", { className: "legend" }, legend),
  );
}

/** Returns the parts of a device's memory. An unloaded model holds none, and an emptied one only its weights. */
function heldMemory(device, { state, emptied }) {
  const fields = Object.entries(MEMORY_FIELDS).filter(([name, field]) => name !== "projector" || device[field]);
  return fields.map(([name, field]) => {
    const isHeld = state !== "unloaded" && (!emptied || field === "weights_bytes");
    return { name, bytes: isHeld ? device[field] : 0 };
  });
}

function describeLayers({ blocks, output }) {
  const layers = [];
  if (blocks) layers.push(blocks === 1 ? "1 block" : `${blocks} blocks`);
  if (output) layers.push("the output layer");
  return layers.join(" and ") || "embeddings";
}

function unusedWorkerCard(worker, model) {
  const className = worker.state === "away" ? "away" : "";
  const text = element("p", {}, describeUnusedWorker(worker, model));
  return element("li", { className }, cardTitle(worker.name, worker), text);
}

function describeUnusedWorker(worker, { plan, progress }) {
  if (worker.error) return worker.error;
  const isOwnDevice = (name) => name.split("/")[0] === worker.name;
  const loadingDevice = Object.keys(progress).find(isOwnDevice);
  if (loadingDevice) return describeProgress(progress[loadingDevice]);
  const reason = plan?.unused.find(({ name }) => isOwnDevice(name))?.reason;
  return reason ? `Left out: it ${reason}.` : "Spare.";
}

function cardTitle(name, worker) {
  return element("h3", {}, name, element("small", {}, describeLocation(worker)));
}

function describeLocation(worker) {
  if (!worker) return "this machine";
  if (worker.state === "away") return "away";
  return worker.round_trip_s ? `link ${(1000 * worker.round_trip_s).toFixed(1)} ms` : "remote";
}

function describeProgress(fraction) {
  return `${percent(fraction, 1)} loaded`;
}

function percent(part, whole) {
  return whole ? `${Math.round((100 * part) / whole)}%` : "–";
}
