// Draws a conversation's turns. Their buttons have no listeners: chat.js has one for all, which reads their `value`.

import { actionButton, byId, element, setChildren } from "./dom.js";
import { picture } from "./images.js";
import { markdown } from "./markdown.js";

const FOLLOW_MARGIN_PX = 60; // the log keeps scrolling with a reply while it is this near its end

const log = byId("messages");

/** Draws all turns. `runningTurn` is the one that is being answered, if any. */
export function drawTurns(turns, runningTurn) {
  following(() => setChildren(log, turns.map((turn) => turnNode(turn, turn === runningTurn))));
}

/** Draws the last turn alone, whose reply is being written. */
export function drawRunningTurn(turn) {
  following(() => setChildren(log.lastChild, [...turnNode(turn, true).childNodes]));
}

/** Puts a field in the place of a turn's question, until the turns are next drawn. */
export function drawEditor(index, text) {
  const field = element("textarea", { value: text, rows: 3, ariaLabel: "Your message" });
  const buttons = [actionButton("Send again", "resend", { className: "primary" }), actionButton("Cancel", "cancel")];
  log.children[index].firstChild.replaceWith(element("div", { className: "editor" }, field, buttons));
  field.focus();
}

function turnNode({ text, images, reply }, isRunning) {
  const question = element("article", { className: "user", ariaLabel: "You" }, images.map(picture), text);
  const answer = element(
    "article",
    { className: "assistant", ariaLabel: "The model" },
    reply.reasoning ? [element("aside", { ariaLabel: "Reasoning" }, reply.reasoning)] : [],
    element("div", {}, markdown(isRunning ? withBoldClosed(reply.content) : reply.content)),
    isRunning ? [] : footers(reply),
  );
  const buttons = [actionButton("Copy", "copy"), actionButton("Retry", "retry"), actionButton("Edit", "edit")];
  const actions = element("div", { className: "actions" }, isRunning ? [] : buttons.slice(reply.content ? 0 : 1));
  return element("div", { className: "turn" }, question, answer, actions);
}

function footers({ content, note, error }) {
  const unseen = content ? "" : "With no answer, this message is left out of later prompts.";
  const notes = [note, unseen].filter(Boolean).join(" ");
  return [
    ...(error ? [element("footer", { className: "error", role: "alert" }, error)] : []),
    ...(notes ? [element("footer", {}, notes)] : []),
  ];
}

/** Closes bold text that starts the last line, so that a heading doesn't show its stars while it streams in. */
function withBoldClosed(text) {
  return text.replace(/(^|\n)(\*\*[^*\n]*[^*\s])[ *]?$/, "$1$2**");
}

function following(draw) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_MARGIN_PX;
  draw();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}
