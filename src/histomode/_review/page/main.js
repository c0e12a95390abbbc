// The review page: connects the image list, the viewer, the tools and the shortcuts.

import { coalesceCalls, getJson } from "./api.js";
import { preferences } from "./display.js";
import { $, showToast, toSentence } from "./dom.js";
import { bindKeys, click, listViewBindings } from "./keys.js";
import { ImageList } from "./list.js";
import { Overlay } from "./overlay.js";
import { clearPanel } from "./panel.js";
import { ImageSession } from "./session.js";
import { setWarning, showPlaceholder, showTableStatus, startPolling } from "./status.js";
import { Tools } from "./tools.js";
import { Viewer } from "./viewer.js";

const viewer = new Viewer();
const overlay = new Overlay(viewer);
const tools = new Tools(viewer, overlay);
const list = new ImageList(openImage, "reviewed");
const pollRun = startPolling(fetchRun);
let session = null;
let listVersion = "";

function openImage(id) {
  session?.close();
  session = null;
  const image = list.findImage(id);
  list.setCurrent(id);
  clearPanel(image);
  setWarning("source", null);
  if (!image) return showPlaceholder("This run has no images.");
  history.replaceState(null, "", `#${id}`);
  document.title = `${image.name} · histomode review`;
  if (image.is_failed) return showPlaceholder(`${image.name} has no result: ${image.notes.join(" ")}`);
  showPlaceholder("Opening…");
  const pending = (session = new ImageSession(id, { viewer, overlay, tools, list, pollRun, reopenImage }));
  // With a key held down, only the image that remains selected is loaded.
  loadSession().catch((error) => pending === session && showPlaceholder(toSentence(error.message)));
}

const loadSession = coalesceCalls(async () => {
  const pending = session;
  if (!pending || pending.metadata) return;
  await pending.open();
  if (pending !== session) return;
  showPlaceholder(null);
  setWarning("source", pending.metadata.image.warning);
});

function reopenImage() {
  showToast("a run has replaced this result; the edits were applied to the new one");
  openImage(list.currentId);
}

async function fetchRun() {
  const run = await getJson("run", { version: listVersion });
  showTableStatus(run.tables);
  if (!run.images) return;
  listVersion = run.version;
  list.setImages(run.images);
  $("#run-name").textContent = $("#run-name").title = `${run.job} · ${run.name}`;
  const current = list.findImage(list.currentId);
  if (!current) openImage(list.findInitial()?.id);
  else if (current.is_failed !== !session) openImage(current.id);
  else if (session?.state) await session.refreshState();
}

async function markAndOpenNext() {
  const current = session;
  const command = { action: "set_reviewed", is_reviewed: true };
  if (current?.state && !current.state.is_reviewed && !(await current.sendCommand(command))) return;
  if (current === session && !list.openUnreviewed()) showToast("every listed image is reviewed");
}

function bindToggle(selector, onToggle) {
  $(selector).onclick = () => {
    const isOn = $(selector).ariaPressed !== "true";
    $(selector).ariaPressed = String(isOn);
    onToggle(isOn);
  };
}

$("#undo").onclick = () => session.sendCommand({ action: "undo" });
$("#redo").onclick = () => session.sendCommand({ action: "redo" });
$("#reviewed").onclick = () =>
  session.sendCommand({ action: "set_reviewed", is_reviewed: !session.state.is_reviewed });
$("#next-low-confidence").onclick = () => stepByConfidence(1);
bindToggle("#density", () => session?.objects?.refreshDensity());
bindToggle("#distinct-colours", (usesDistinctColours) => overlay.update({ usesDistinctColours }));
bindToggle("#overlay", (isOn) => {
  overlay.update({ showsOutlines: (preferences.showsOverlay = isOn) });
  session?.display?.applyOpacity();
});

const stepPlane = (isTime) => (sign) => session?.display?.stepPlane(sign, isTime);
const stepByConfidence = (sign) => session?.objects?.goToLowConfidence(sign);
bindKeys([
  [["v", "Escape"], "V", "Reject or restore", () => tools.selectTool("select")],
  [["a"], "A", "Add", click("[data-tool=add]")],
  [["m"], "M", "Merge", click("[data-tool=merge]")],
  [["s"], "S", "Split", click("[data-tool=split]")],
  [["c"], "C", "Change the class", click("[data-tool=classify]")],
  [["x"], "X", "Exclude a region", click("[data-tool=exclude]")],
  [["Ctrl+z"], "Ctrl+Z", "Undo", click("#undo")],
  [["Ctrl+Shift+z", "Ctrl+y"], "Ctrl+Shift+Z", "Redo", click("#redo")],
  [["Shift+n", "n"], "N", "Next by low confidence; Shift: back", stepByConfidence],
  [["Delete", "Backspace"], "Delete", "Reject the framed object", () => tools.target?.rejectFocused()],
  [["r"], "R", "Mark as reviewed", click("#reviewed")],
  [["Enter"], "Enter", "Mark, and open the next", markAndOpenNext],
  [["ArrowUp", "ArrowDown", "k", "j"], "↑ ↓", "Previous or next image", (sign) => list.openNext(sign)],
  [["h"], "H", "Next hot spot", () => session?.objects?.goToHotSpot()],
  [["o"], "O", "Show or hide the overlay", click("#overlay")],
  [["i"], "I", "Individual colours", click("#distinct-colours")],
  [["d"], "D", "Density map", click("#density")],
  [["ArrowLeft", "ArrowRight"], "← →", "Previous or next slice", stepPlane(false)],
  [[",", "."], ", .", "Previous or next time point", stepPlane(true)],
  ...listViewBindings(viewer, () => session?.display),
]);
tools.selectTool();
