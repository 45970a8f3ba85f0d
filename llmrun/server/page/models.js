// Runs the menu of models, and knows what each of them can do.

import { callOwn } from "./api.js";
import { current, onOpen, save } from "./conversations.js";
import { byId, element, setChildren } from "./dom.js";

const LABELS = { embedding: "embeddings", rerank: "reranking" };

let models = null; // the entries of /status, once it has answered
let defaultName = null; // the server's
let capabilities = {}; // by name; null for a model that is not on disk, or can't be read
let described = ""; // the models that `capabilities` is about
let chosen = ""; // in the menu, or empty while that is left to the page

export function startModels() {
  onOpen(() => {
    chosen = current.model;
    drawMenu();
  });
  byId("model").onchange = ({ target }) => {
    showModel(target.value);
    if (!chats(chosen)) return;
    current.model = chosen;
    save();
  };
}

/** Returns the name of the model that the page shows. It is empty if there is none. */
export function chosenModel() {
  return byId("model").value;
}

/** Shows a model. The open conversation gets it with its next message. */
export function showModel(name) {
  chosen = name;
  drawMenu();
}

/** Takes the entries of /status. It asks what the models can do only when they have changed. */
export async function updateModels(entries, serversDefault) {
  const files = JSON.stringify(entries.map(({ name, path }) => [name, path]));
  if (files !== described) capabilities = await callOwn("capabilities");
  described = files;
  models = entries;
  defaultName = serversDefault;
  drawMenu();
}

/** Returns why the chosen model can't take a message, or "" if it may. */
export function whyNoChat(withImages) {
  const name = chosenModel();
  if (!models) return "";
  if (!name) return "There is no model yet. Pull one first.";
  if (!isOffered(name)) return `The server no longer has ${name}. Choose another model.`;
  if (!chats(name)) return `${name} is for ${labelOf(name)}, and writes no text. Choose another model.`;
  return withImages && !sees(name) ? `${name} has no vision. Remove the images, or choose a model that sees.` : "";
}

function drawMenu() {
  const names = (models ?? []).map((each) => each.name);
  const shown = chosen || (names.includes(chosenModel()) && chats(chosenModel()) ? chosenModel() : bestModel());
  if (shown && !names.includes(shown)) names.push(shown);
  const option = (name) => element("option", { value: name }, labelOf(name) ? `${name} (${labelOf(name)})` : name);
  setChildren(byId("model"), names.map(option));
  if (chosenModel() !== shown) byId("model").value = shown;
  byId("attach").disabled = !sees(shown);
}

/** Returns a model that chats if there is one, and among those the default, or one that is loaded, or on disk. */
function bestModel() {
  const chatting = (models ?? []).filter(({ name }) => chats(name));
  if (chatting.some(({ name }) => name === defaultName)) return defaultName;
  const loaded = chatting.find(({ state }) => state !== "unloaded");
  return (loaded ?? chatting.find(({ name }) => capabilities[name]) ?? chatting[0] ?? models?.[0])?.name ?? "";
}

function labelOf(name) {
  if (!models) return "";
  if (!isOffered(name)) return "not on this server";
  return capabilities[name] ? (LABELS[capabilities[name][0]] ?? "") : "not on disk";
}

function isOffered(name) {
  return models.some((each) => each.name === name);
}

function chats(name) {
  return capabilities[name]?.includes("completion") ?? true;
}

function sees(name) {
  return capabilities[name]?.includes("vision") ?? true;
}
