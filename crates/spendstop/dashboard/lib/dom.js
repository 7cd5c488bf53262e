// Element creation and DOM patching. Strings become only text nodes and attributes, and are never parsed as HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const EVENT_HANDLER_NAMES = ["onclick", "oninput", "onchange", "onsubmit"];
const renderedValues = new WeakMap();

const isRenderable = (child) => child !== null && child !== undefined && child !== false && child !== "";

/** Hyperscript: `h("p.note", { title }, "text", [children])`. Attributes are optional; false and null are skipped. */
export const h = (selector, ...args) => buildElement((tag) => document.createElement(tag), selector, args);
export const svg = (selector, ...args) =>
  buildElement((tag) => document.createElementNS(SVG_NAMESPACE, tag), selector, args);

function buildElement(createElement, selector, args) {
  const [tag, ...classes] = selector.split(".");
  const { value, class: extraClass, ...attributes } = args[0]?.constructor === Object ? args.shift() : {};
  const element = createElement(tag || "div");
  for (const [name, attributeValue] of Object.entries({
    class: [...classes, extraClass].filter(Boolean).join(" ") || null,
    ...attributes,
  })) {
    if (EVENT_HANDLER_NAMES.includes(name)) element[name] = attributeValue;
    else if (attributeValue === true) element.setAttribute(name, "");
    else if (attributeValue !== false && attributeValue !== null && attributeValue !== undefined)
      element.setAttribute(name, attributeValue);
  }
  element.append(...args.flat(Infinity).filter(isRenderable));
  if (value !== undefined) {
    element.value = value;
    renderedValues.set(element, value);
  }
  return element;
}

/**
 * Patches the children of `parent` to match `content`. Existing nodes are reused, so a refresh preserves focus,
 * selection, scroll position and typed text. Siblings that can be reordered need a `data-key`. The children of an
 * element with `data-skip-children` are not patched.
 */
export function patchContent(parent, content) {
  patchChildren(parent, h("div", [content]));
}

const getNodeKey = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patchChildren(parent, newParent) {
  const reusableNodes = Map.groupBy(parent.childNodes, getNodeKey);
  const nodes = [...newParent.childNodes].map((node) => patchNode(reusableNodes.get(getNodeKey(node))?.shift(), node));
  [...reusableNodes.values()].flat().forEach((node) => node.remove());
  let insertionPoint = parent.firstChild;
  for (const node of nodes) {
    if (node === insertionPoint) insertionPoint = insertionPoint.nextSibling;
    else parent.insertBefore(node, insertionPoint);
  }
}

function patchNode(existingNode, newNode) {
  if (!existingNode) return newNode;
  if (existingNode instanceof Text) {
    if (existingNode.data !== newNode.data) existingNode.data = newNode.data;
    return existingNode;
  }
  for (const name of new Set([...existingNode.getAttributeNames(), ...newNode.getAttributeNames()])) {
    const attributeValue = newNode.getAttribute(name);
    if (name === "open" || attributeValue === existingNode.getAttribute(name)) continue;
    if (attributeValue === null) existingNode.removeAttribute(name);
    else existingNode.setAttribute(name, attributeValue);
  }
  EVENT_HANDLER_NAMES.forEach((name) => (existingNode[name] = newNode[name]));
  if (!existingNode.hasAttribute("data-skip-children")) patchChildren(existingNode, newNode);
  const isFocusedSearch = existingNode.type === "search" && existingNode === document.activeElement;
  if (renderedValues.get(existingNode) !== renderedValues.get(newNode) && !isFocusedSearch)
    existingNode.value = renderedValues.get(newNode) ?? "";
  renderedValues.set(existingNode, renderedValues.get(newNode));
  return existingNode;
}
