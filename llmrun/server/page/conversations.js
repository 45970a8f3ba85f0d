// Holds the conversations and which of them is open, and wires their list and the open one's settings.
//
// A conversation is { id, updatedAt, model, settings, turns }. Its settings are the texts of their fields.
// A turn is { text, images, reply }, and a reply is { content, reasoning, note, error }.

import { actionButton, byId, element, setChildren, setText } from "./dom.js";
import { exportJson, exportMarkdown } from "./export.js";
import { openStore, write } from "./store.js";

const SETTINGS = ["system", "temperature", "max_tokens", "reasoning"]; // the ids of their fields
const OPEN_KEY = "conversation"; // in sessionStorage, so that each tab has its own
const RELEASED_KEY = "chat-v1"; // where earlier pages kept a tab's one conversation
const TITLE_LENGTH = 60;

const conversations = new Map(); // by id
const listeners = [];
let writing = null; // the conversation whose reply this tab is writing

/** The open conversation. Whoever changes it calls `save`. */
export let current = null;

/** Has a function called whenever another conversation is opened, or another tab has changed the open one. */
export function onOpen(listener) {
  listeners.push(listener);
}

export function setWriting(conversation) {
  writing = conversation;
}

/** Opens this tab's conversation, or else the one that was used last. */
export async function startConversations() {
  for (const each of await openStore(takeFromOtherTab).catch(reportFailure)) conversations.set(each.id, each);
  await takeReleasedChat();
  open(conversations.get(sessionStorage.getItem(OPEN_KEY)) ?? newestFirst()[0] ?? create());

  byId("settings").oninput = ({ target }) => {
    current.settings[target.id] = target.value;
    save();
  };
  byId("clear").onclick = () => {
    if (current.turns.length) openCopy(0);
    byId("prompt").focus();
  };
  byId("conversations").onclick = ({ target }) => {
    if (conversations.has(target.value)) open(conversations.get(target.value));
    byId("chat").scrollIntoView(); // on a phone, the list is below it
  };
  byId("export-json").onclick = () => exportJson(current, titleOf(current));
  byId("export-markdown").onclick = () => exportMarkdown(current, titleOf(current));
  byId("delete").onclick = () => {
    if (!confirm(`Delete "${titleOf(current)}"?`)) return;
    conversations.delete(current.id);
    write(current.id, null).catch(reportFailure);
    open(newestFirst()[0] ?? create());
  };
}

/** Stores a conversation, unless it has been deleted. */
export function save(conversation = current) {
  if (!conversations.has(conversation.id)) return;
  conversation.updatedAt = Date.now();
  drawList();
  write(conversation.id, conversation).then(() => setText(byId("storage-error"), ""), reportFailure);
}

/** Opens a new conversation with the open one's model and settings, and that many of its first turns. */
export function openCopy(turnCount) {
  const { model, settings, turns } = current;
  open(create(structuredClone({ model, settings, turns: turns.slice(0, turnCount) })));
  save();
}

function create(fields = {}) {
  const id = newId();
  conversations.set(id, { id, updatedAt: Date.now(), model: "", settings: {}, turns: [], ...fields });
  return conversations.get(id);
}

function newId() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

function open(conversation) {
  current = conversation;
  sessionStorage.setItem(OPEN_KEY, current.id);
  for (const id of SETTINGS) byId(id).value = current.settings[id] ?? "";
  drawList();
  for (const listener of listeners) listener();
}

function takeFromOtherTab(id, conversation) {
  if (id === writing?.id) {
    // Both tabs have changed it, so this tab's version goes on as a conversation of its own.
    writing.id = newId();
    conversations.set(writing.id, writing);
    sessionStorage.setItem(OPEN_KEY, current.id);
  }
  if (conversation) conversations.set(id, conversation);
  else conversations.delete(id);
  if (id === current?.id) open(conversation ?? newestFirst()[0] ?? create());
  else drawList();
}

async function takeReleasedChat() {
  const messages = JSON.parse(sessionStorage.getItem(RELEASED_KEY) ?? "[]");
  if (!messages.length) return;
  const turns = [];
  for (let index = 0; index < messages.length; index += 2) {
    const [{ content }, answer] = messages.slice(index);
    const parts = typeof content === "string" ? [{ text: content }] : content;
    turns.push({
      text: parts.map((part) => part.text ?? "").join(""),
      images: parts.filter((part) => part.image_url).map((part) => part.image_url.url),
      reply: { content: answer.content, reasoning: answer.reasoning_content },
    });
  }
  const conversation = create({ turns });
  await write(conversation.id, conversation).then(() => sessionStorage.removeItem(RELEASED_KEY), reportFailure);
}

function drawList() {
  const isListed = (each) => each.turns.length || each.settings.system || each === current;
  const item = (each) => element("li", {}, actionButton(titleOf(each), each.id, { ariaCurrent: each === current }));
  setChildren(byId("conversations"), newestFirst().filter(isListed).map(item));
}

function newestFirst() {
  return [...conversations.values()].sort((first, second) => second.updatedAt - first.updatedAt);
}

function titleOf({ turns }) {
  if (!turns.length) return "Empty chat";
  return [...turns[0].text.trim().slice(0, 2 * TITLE_LENGTH)].slice(0, TITLE_LENGTH).join("") || "An image";
}

/** Says that conversations aren't being kept, and returns none. */
function reportFailure(error) {
  const problem = `This browser can't keep the conversation (${error?.name}).`;
  setText(byId("storage-error"), `${problem} Export it, or delete others.`);
  return [];
}
