// The validation page: an observer marks the objects of each sampled field, without seeing the result.

import { createQueue, getJson, postJson } from "./api.js";
import { Display } from "./display.js";
import { $, showToast, toSentence } from "./dom.js";
import { bindKeys, click, listViewBindings } from "./keys.js";
import { ImageList } from "./list.js";
import { Overlay } from "./overlay.js";
import { showReviewed } from "./panel.js";
import { reportSave, setWarning, showPlaceholder, showTableStatus, startPolling } from "./status.js";
import { Viewer } from "./viewer.js";

const REMOVAL_RADIUS_PX = 7; // In screen pixels: the radius of a drawn mark.
const MARGIN_FRACTION = 0.1; // Of the field's size. The margin shows objects that cross the frame.

const viewer = new Viewer();
const overlay = new Overlay(viewer);
const list = new ImageList(openField, "counted");
const enqueue = createQueue();
const pollStudy = startPolling(() => enqueue(fetchStudy));
let observer = sessionStorage.getItem("observer") ?? "";
let display = null; // Null while no field is ready for marks.
let undoCommands = [];

const getField = () => list.findImage(list.currentId);

async function fetchStudy() {
  showStudy(await getJson("validation", { observer }));
}

function showStudy({ tables, job, nouns, observers, fields }) {
  showTableStatus(tables);
  $("#run-name").textContent = `${job} · blind count`;
  for (const element of document.querySelectorAll(".noun")) element.textContent = nouns[0];
  if (!observer) return askForObserver(observers);
  const toRow = (field, index) => ({ ...field, id: `${index}`, name: `Field ${index + 1}`, notes: [] });
  list.setImages(fields.map(toRow));
  if (!getField()) openField(list.findInitial().id);
  $("#patient").textContent = `Observer ${observer}`;
  $("#completion").hidden = !fields.every((field) => field.is_reviewed);
  showMarks();
}

function askForObserver(observers) {
  if ($("#observer-dialog").open) return;
  $("#observers").replaceChildren(...observers.map((name) => new Option(name)));
  $("#observer-dialog").showModal();
}

function showMarks() {
  const { marks, is_reviewed: isComplete } = getField();
  overlay.update({ marks: display ? marks : [] });
  $("#mark-count").value = marks.length;
  $("#undo").disabled = !undoCommands.length;
  showReviewed(isComplete, !display, ["Field is complete", "Counted"]);
}

function openField(id) {
  display?.close();
  [display, undoCommands] = [null, []];
  list.setCurrent(id);
  history.replaceState(null, "", `#${id}`);
  $("#name").textContent = getField().name;
  document.title = `${getField().name} · histomode validation`;
  showPlaceholder("Opening…");
  showMarks();
  enqueue(() => loadField(id)).catch((error) => showPlaceholder(toSentence(error.message)));
}

async function loadField(id) {
  if (id !== list.currentId || display) return;
  const { image_id: imageId, box, position } = getField();
  if (!imageId) throw new Error("this field's image is no longer in the run, or has changed");
  const { image, roi } = await getJson(`images/${imageId}/source`, position);
  if (!image.has_source) throw new Error(image.warning);
  const loading = new Display(imageId, { image, overlay: "outlines" }, viewer);
  const margin = MARGIN_FRACTION * Math.max(box[2] - box[0], box[3] - box[1]);
  viewer.homeBox = box.map((edge, n) => edge + (n < 2 ? -margin : margin));
  Object.assign(loading.position, position);
  await loading.open();
  if (id !== list.currentId) return loading.close();
  display = loading;
  $("#planes").hidden = true;
  overlay.setRoi(roi);
  overlay.update({ field: box });
  setWarning("source", image.warning);
  showPlaceholder(null);
  showMarks();
}

/** `makeCommand` gets the field as it is after the earlier commands, so that fast clicks apply in order. */
function sendCommand(makeCommand) {
  const { currentId } = list;
  const save = async () => {
    const command = makeCommand(list.findImage(currentId));
    showStudy(await postJson("validation", { observer, field: +currentId, ...command }));
  };
  return enqueue(() => reportSave(save).finally(() => void pollStudy()));
}

function toggleMark(point) {
  if (!display) return;
  const [undoStack, radius] = [undoCommands, REMOVAL_RADIUS_PX / viewer.transform.scale];
  sendCommand(({ marks }) => {
    const mark = marks.find(([x, y]) => Math.hypot(x - point[0], y - point[1]) <= radius);
    undoStack.push({ action: mark ? "add" : "remove", point: mark ?? point });
    return { action: mark ? "remove" : "add", point: mark ?? point };
  });
}

async function completeAndOpenNext() {
  if (!display || !(await sendCommand(() => ({ action: "complete" })))) return;
  if (!list.openUnreviewed()) showToast("every field is counted; report.html has the agreement");
}

viewer.addEventListener("tap", ({ detail }) => toggleMark(detail.map((value) => +value.toFixed(1))));
$("#undo").onclick = () => {
  const command = undoCommands.pop();
  if (command) sendCommand(() => command);
};
$("#reviewed").onclick = () =>
  getField().is_reviewed ? sendCommand(() => ({ action: "reopen" })) : completeAndOpenNext();
$("#observer-dialog form").onsubmit = () => {
  sessionStorage.setItem("observer", (observer = $("#observer").value.trim()));
  pollStudy();
};
$("#change-observer").onclick = () => {
  sessionStorage.removeItem("observer");
  history.replaceState(null, "", location.search);
  location.reload();
};
$("#reviewed kbd").textContent = "Enter";
$("#hint").textContent = "Click to add a mark, and click a mark to remove it. Drag to pan.";
$("#history").hidden = $("#instructions").hidden = false;
$("#redo").hidden = $("#overlay").hidden = true;
bindKeys([
  [["Enter"], "Enter", "Complete, and open the next", completeAndOpenNext],
  [["ArrowUp", "ArrowDown", "k", "j"], "↑ ↓", "Previous or next field", (sign) => list.openNext(sign)],
  [["Ctrl+z"], "Ctrl+Z", "Undo", click("#undo")],
  ...listViewBindings(viewer, () => display),
]);
