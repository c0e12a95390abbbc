// The objects of the open image: visible outlines, low-confidence objects, the hot spots and the density map.

import { coalesceCalls, getJson } from "./api.js";
import { $, showToast } from "./dom.js";
import { decodeShapes } from "./shapes.js";
import { reportError } from "./status.js";

const MARGIN_FRACTION = 0.15; // Fetched beyond each edge of the view, so a short pan needs no request.
const MAX_ZOOM_RATIO = 1.3;
const MIN_VIEW_RADIUS_PX = 110;

export class ObjectLayer {
  #fetched = null;
  #isOpen = true;
  #hotSpotIndex = -1;
  #version = null;

  /** `sendCommand` resolves after the page shows the new state. */
  constructor({ id, metadata, viewer, overlay, display, sendCommand }) {
    Object.assign(this, { id, metadata, viewer, overlay, display, sendCommand });
    this.refreshView = coalesceCalls(() => this.#fetchView().catch(reportError));
    this.refreshDensity = coalesceCalls(() => this.#fetchDensity().catch(reportError));
    this.pending = Promise.resolve();
    viewer.addEventListener("move", this.refreshView);
    display.addEventListener("plane", () => {
      this.#setFocus(null);
      this.refreshView();
    });
  }

  close() {
    this.#isOpen = false;
    this.viewer.removeEventListener("move", this.refreshView);
    $("#confidence").hidden = $("#colour-bar").hidden = true;
  }

  /** Append the indices of the displayed plane to [x, y], from the last axis to the first. */
  toFullPoint = (point) => [
    ...point.map((value) => +value.toFixed(2)),
    ...this.display.leadingAxes.map((axis) => this.display.position[axis]).reverse(),
  ];

  /** The server rejects the edit if it would change an object other than `shapes`, which the user saw. */
  sendEdit(action, points, { shapes, tolerance = 0, ...fields } = {}) {
    this.#setFocus(null);
    // Displayed outlines are simplified, so the server needs a larger tolerance.
    const selection = {
      object_ids: shapes?.map(({ id }) => id),
      tolerance_px: tolerance && 2 * tolerance + 1.5,
    };
    return (this.pending = this.sendCommand({ action, points, ...selection, ...fields }));
  }

  /** Resolves when the displayed outlines match the server, so that a hit test is valid. */
  waitUntilSynced() {
    return this.pending.then(this.refreshView);
  }

  async showState(state) {
    this.overlay.update({ excludedRegions: decodeShapes(state.excluded_regions), hotSpots: state.hot_spots });
    if (state.version === this.#version) return;
    this.#version = state.version;
    this.refreshDensity();
    await this.refreshView();
  }

  /** Frame the location of `edit`. `command` is "undo" or "redo" if the edit has just been reversed. */
  revealEdit({ action, point, box, is_discard: isDiscard }, command) {
    if (command)
      showToast(`${command === "undo" ? "undone" : "redone"}: ${isDiscard ? "discard of " : ""}${action}`);
    this.#goToPlane(point);
    if (!command || !this.viewer.containsBox(box)) this.#goToBox(box);
    this.#setFocus({ box });
  }

  #goToPlane(point) {
    const axes = this.display.leadingAxes.reverse();
    this.display.moveTo(Object.fromEntries(axes.map((axis, n) => [axis, Math.floor(point[2 + n] ?? 0)])));
  }

  #goToBox([left, top, right, bottom]) {
    const radius = Math.max(MIN_VIEW_RADIUS_PX, right - left, bottom - top);
    this.viewer.showAround([(left + right) / 2, (top + bottom) / 2], radius);
  }

  #setFocus(focus, caption = "") {
    this.overlay.update({ focus });
    Object.assign($("#confidence"), { textContent: caption, hidden: !caption });
  }

  goToHotSpot(index = this.#hotSpotIndex + 1) {
    const spots = this.overlay.hotSpots;
    if (!spots.length) return showToast("this image has no hot spots");
    const { x, y, radius } = spots[(this.#hotSpotIndex = index % spots.length)];
    this.#setFocus(null);
    this.viewer.showAround([x, y], 1.08 * radius);
  }

  goToLowConfidence(direction) {
    if (!this.metadata.has_confidence) return;
    return (this.pending = this.pending.then(() => this.#fetchLowConfidence(direction)));
  }

  /** Reject the focused object if it is visible, and focus the next. */
  async rejectFocused() {
    await this.pending;
    const { focus } = this.overlay;
    if (!focus?.point || !this.viewer.containsBox(focus.box))
      return showToast("no framed object is in view; press N to go to one");
    if (await this.sendEdit("reject", [focus.point], { shapes: [focus] })) await this.goToLowConfidence(1);
  }

  async #fetchLowConfidence(direction) {
    const key = `rank ${this.id}`; // Persists through a page reload.
    const rank = sessionStorage.getItem(key) ?? -1;
    const content = await getJson(`images/${this.id}/low-confidence`, { rank, direction }).catch((error) =>
      showToast(error.message, true),
    );
    if (!this.#isOpen || content === undefined) return;
    sessionStorage.setItem(key, content?.rank ?? -1);
    this.#setFocus(null);
    if (!content) return showToast(direction > 0 ? "no further object; N starts again" : "no earlier object");
    this.#goToPlane(content.point);
    this.#goToBox(content.box);
    const position = `${content.rank + 1} of ${content.total.toLocaleString("en")}`;
    this.#setFocus(content, `${position}, confidence ${content.confidence.toFixed(2)}. Delete rejects it.`);
  }

  async #fetchView() {
    if (!this.#isOpen || !this.viewer.layout) return;
    const view = this.viewer.window;
    const key = JSON.stringify([this.#version, this.display.position]);
    if (this.#fetched?.key === key && coversView(this.#fetched, view)) return;
    const requested = addMargin(view);
    const content = await getJson(`images/${this.id}/objects`, { ...requested, ...this.display.position });
    if (!this.#isOpen) return;
    this.#fetched = { ...requested, key };
    if (content.dots && !this.overlay.dots) {
      const subject = content.subsampling > 1 ? `1 in ${content.subsampling} objects` : "objects";
      showToast(`${subject} are shown as dots; zoom in for outlines`);
    }
    this.overlay.update({ shapes: content.dots ? [] : decodeShapes(content), dots: content.dots && content });
  }

  async #fetchDensity() {
    const isEnabled = () => this.#isOpen && !$("#density").hidden && $("#density").ariaPressed === "true";
    const map = isEnabled() && (await getJson(`images/${this.id}/density`));
    const bitmap =
      map && (await createImageBitmap(new Blob([Uint8Array.from(atob(map.png), (c) => c.charCodeAt(0))])));
    if (!this.#isOpen) return;
    this.overlay.update({ density: isEnabled() && map ? { bitmap, blockPx: map.block_px } : null });
    $("#colour-bar").hidden = !this.overlay.density;
    if (!map) return;
    $("#colour-bar span").textContent = `0 to ${map.max_density.toLocaleString("en")} per mm²`;
    $("#colour-bar i").style.background = `linear-gradient(to right, ${map.ramp.join()})`;
  }
}

function addMargin({ left, top, right, bottom, downsample }) {
  const [dx, dy] = [MARGIN_FRACTION * (right - left), MARGIN_FRACTION * (bottom - top)];
  return { left: left - dx, top: top - dy, right: right + dx, bottom: bottom + dy, downsample };
}

function coversView({ left, top, right, bottom, downsample }, view) {
  const isSimilarZoom = Math.abs(Math.log(downsample / view.downsample)) < Math.log(MAX_ZOOM_RATIO);
  return (
    isSimilarZoom && left <= view.left && top <= view.top && right >= view.right && bottom >= view.bottom
  );
}
