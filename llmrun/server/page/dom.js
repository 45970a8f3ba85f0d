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

/** Replaces a node's children only if they differ, which keeps a selection and a screen reader's place. */
export function setChildren(node, children) {
  const old = node.children;
  const isSame = old.length === children.length && children.every((child, index) => child.isEqualNode(old[index]));
  if (!isSame) node.replaceChildren(...children);
}
