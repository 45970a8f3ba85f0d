// Builds all of the page's elements. A string becomes a text node, so nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

/** Returns a new element. Each child is a node, a string, or an array of those. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) node.append(child);
  return node;
}

/** Sets a node's text only if it differs, or a screen reader would read it out again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * Makes a node's children like these, and changes only what differs. That keeps a selection, the focus and a screen
 * reader's place. A node that stays keeps its old listeners, so the children must have none.
 */
export function setChildren(node, children) {
  const old = [...node.childNodes];
  children.forEach((child, index) => (old[index] ? update(old[index], child) : node.append(child)));
  for (const extra of old.slice(children.length)) extra.remove();
}

function update(old, wanted) {
  if (old.isEqualNode(wanted)) return;
  if (old.nodeName !== wanted.nodeName) {
    old.replaceWith(wanted);
  } else if (old instanceof Text) {
    let same = 0;
    while (same < old.length && old.data[same] === wanted.data[same]) same++;
    old.replaceData(same, old.length, wanted.data.slice(same));
  } else {
    for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of wanted.attributes) {
      // The page's policy forbids setting the attribute `style`, but not the property.
      if (name === "style") old.style.cssText = value;
      else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    setChildren(old, [...wanted.childNodes]);
  }
}

/** Returns a button for a listener further up, which finds what to do in its `value`. */
export function actionButton(label, action, properties = {}) {
  return element("button", { type: "button", value: action, ...properties }, label);
}

/** Puts a text on the clipboard. A page that is served over plain HTTP to another machine has only the older way. */
export async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  addEventListener("copy", fill, { once: true });
  const isCopied = document.execCommand("copy");
  removeEventListener("copy", fill);
  if (!isCopied) throw new Error("The browser refused to copy.");
}
