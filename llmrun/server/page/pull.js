// Pulls a model onto the server's machine, and shows its progress.

import { call, callOwn, jsonLines } from "./api.js";
import { formatSize } from "./cluster.js";
import { byId, setText } from "./dom.js";
import { showModel } from "./models.js";

const OLLAMAS_WORDS = /model not found\. |It doesn't use Ollama's registry\. /g; // which its route has for its clients

let running = null; // the AbortController of the pull in progress

export function startPull() {
  byId("pull").onsubmit = (event) => {
    event.preventDefault();
    if (!running) pull(byId("pull-name").value.trim());
  };
  byId("pull-cancel").onclick = () => running?.abort();
}

async function pull(model) {
  setRunning(new AbortController());
  showStep({ status: `Looking for ${model}` });
  try {
    const response = await call("api/pull", { model }, { signal: running.signal });
    for await (const step of jsonLines(response)) {
      if (step.status === "success") break;
      showStep(step);
    }
    const { name } = await callOwn("status", model); // the server may list it under another spelling
    showModel(name);
    byId("pull-name").value = "";
    show(`${name} is here. Its first message loads it.`);
  } catch (error) {
    if (error.name === "AbortError") show("Cancelled. What has arrived is kept for the next pull.");
    else show(error.message.replace(OLLAMAS_WORDS, ""), "error");
  }
  setRunning(null);
}

function showStep({ status, completed, total }) {
  if (total) byId("pull-progress").value = completed / total;
  else byId("pull-progress").removeAttribute("value");
  show(total ? `${formatSize(completed)} of ${formatSize(total)}` : status);
}

function show(text, className = "") {
  setText(byId("pull-outcome"), text);
  byId("pull-outcome").className = className;
}

function setRunning(controller) {
  running = controller;
  byId("pull-running").hidden = !running;
}
