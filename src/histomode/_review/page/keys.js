// Keyboard shortcuts and the dialog that lists them.

import { $, html } from "./dom.js";

// The keys that each kind of control keeps while it has the focus. All other keys remain shortcuts.
const CONTROL_KEYS = [
  ["[type=range], select", /^Arrow/],
  ["[type=number]", /^([\d.,eE+-]|Arrow.*|Backspace|Delete|Enter)$/],
  ["[type=search], [type=text]", /./],
  ["button", /^Enter$/],
];

/** Return an action that clicks the element, if it is visible. */
export const click = (selector) => () => $(selector).offsetParent && $(selector).click();

/** Return the bindings that both pages have. `getDisplay` returns the open `Display`, if any. */
export function listViewBindings(viewer, getDisplay) {
  const panKeys = ["Shift+ArrowLeft", "Shift+ArrowRight", "Shift+ArrowUp", "Shift+ArrowDown"];
  return [
    [[..."123456789"], "1 to 9", "Channel", (_, index) => getDisplay()?.contrast.selectChannel(index)],
    [["-", "+", "_", "="], "+ −", "Zoom", (sign) => viewer.zoomBy(2 ** sign)],
    [panKeys, "Shift+arrows", "Pan", (sign, index) => viewer.panBy(...(index < 2 ? [sign, 0] : [0, sign]))],
    [["f"], "F", "Fit to the window", () => viewer.fitImage()],
    [["?"], "", "", click("#help")],
  ];
}

/** Each binding is [keys, label, description, action(sign, index)]. The keys' signs alternate from -1. */
export function bindKeys(bindings) {
  const actions = new Map();
  for (const [keys, label, description, action] of bindings) {
    keys.forEach((key, index) => actions.set(key, () => action(index % 2 ? 1 : -1, index)));
    if (label) $("#keys dl").append(html.div({}, html.dt({}, html.kbd({}, label)), html.dd({}, description)));
  }
  document.addEventListener("keydown", (event) => {
    if (event.altKey || $("dialog[open]") || isControlKey(event)) return;
    const isLetter = /^[a-z]$/i.test(event.key);
    const shift = event.shiftKey && (isLetter || event.key.length > 1) ? "Shift+" : "";
    const control = event.ctrlKey || event.metaKey ? "Ctrl+" : "";
    const action = actions.get(control + shift + (isLetter ? event.key.toLowerCase() : event.key));
    if (!action) return;
    event.preventDefault();
    action();
  });
  // A control that kept the focus after use would consume the next Enter or arrow key.
  document.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
  document.addEventListener("pointerup", ({ target }) => target.matches("[type=range]") && target.blur());
  $("#channel").addEventListener("change", ({ target }) => target.blur());
  $("#viewer").addEventListener("pointerdown", () => document.activeElement?.blur(), true);
  $("#help").onclick = () => $("#keys").showModal();
}

function isControlKey({ target, key, ctrlKey, metaKey }) {
  if (key === "Escape" || (key === "Enter" && target.matches("input"))) target.blur?.();
  if ((ctrlKey || metaKey) && target.matches("[type=number]")) return true;
  return CONTROL_KEYS.some(([selector, pattern]) => target.matches(selector) && pattern.test(key));
}
