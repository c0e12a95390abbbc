// Converts clicks and strokes to edits.

import { $, showToast } from "./dom.js";
import { areBoxesNear, computeBox, EXCLUDED, findShapeAt, isCounted, MANUAL, REJECTED } from "./shapes.js";

const TOLERANCE_PX = 6; // In screen pixels, for hit tests.
const STROKE_SPACING_PX = 3;
const MAX_POINT_COUNT = 2000;

const HINTS = {
  select: "Click an object to reject it, and again to restore it. Drag to pan.",
  add: "Click to add an object of typical size, or draw its outline. Shift+drag pans.",
  merge: "Click two objects, or draw a line through several. Shift+drag pans.",
  split: "Draw a line across an object. Shift+drag pans.",
  classify: "Click an object to change it from negative to positive, or back. Drag to pan.",
  exclude: "Draw around a region to exclude it. Click in it to include it again. Shift+drag pans.",
};

const CLICK_TOOLS = ["select", "classify"]; // With these, a drag pans.

export class Tools {
  name = "select";
  /** The `ObjectLayer` to edit, or null if the image is not editable. */
  target = null;
  #stroke = null;

  constructor(viewer, overlay) {
    Object.assign(this, { viewer, overlay });
    const addHandler = (name, handler) =>
      viewer.osd.addHandler(name, (event) => this.target && handler(event));
    addHandler("canvas-press", (event) => this.#onPress(event));
    addHandler("canvas-drag", (event) => this.#onDrag(event));
    addHandler("canvas-release", () => this.#onRelease());
    addHandler("canvas-pinch", () => this.#cancelStroke());
    viewer.addEventListener("tap", ({ detail }) => this.target && this.#onClick(detail));
    viewer.osd.canvas.onpointermove = (event) => this.#onHover({ x: event.offsetX, y: event.offsetY });
    viewer.osd.canvas.onpointerleave = () => overlay.update({ hoveredId: null });
    for (const button of $("#tools").children) button.onclick = () => this.selectTool(button.dataset.tool);
  }

  /** Also cancels an unfinished stroke or merge. */
  selectTool(name = this.name) {
    this.name = name = $(`[data-tool=${name}]`).hidden ? "select" : name;
    this.#cancelStroke();
    this.overlay.update({ selected: [] });
    for (const button of $("#tools").children) button.ariaPressed = String(button.dataset.tool === name);
    if (this.target) $("#hint").textContent = HINTS[name];
    $("#viewer").style.cursor = this.target && !CLICK_TOOLS.includes(name) ? "crosshair" : "grab";
  }

  get #tolerance() {
    return TOLERANCE_PX / this.viewer.transform.scale;
  }

  #onPress({ position, originalEvent }) {
    if (CLICK_TOOLS.includes(this.name) || originalEvent.shiftKey) return;
    const isClosed = this.name === "add" || this.name === "exclude";
    const category = this.name === "exclude" ? EXCLUDED : MANUAL;
    this.#stroke = { points: [this.viewer.toImagePoint(position)], isClosed, category };
  }

  #onDrag(event) {
    if (!this.#stroke) return;
    event.preventDefaultAction = true;
    const { points } = this.#stroke;
    const point = this.viewer.toImagePoint(event.position);
    if (getDistance(point, points.at(-1)) * this.viewer.transform.scale >= STROKE_SPACING_PX)
      points.push(point);
    this.overlay.update({ stroke: this.#stroke });
  }

  #cancelStroke() {
    this.#stroke = null;
    this.overlay.update({ stroke: null });
  }

  async #onRelease() {
    const stroke = this.#stroke;
    this.#stroke = null;
    if (stroke && this.viewer.isDragging) {
      const stride = Math.ceil(stroke.points.length / MAX_POINT_COUNT);
      const points = stroke.points.filter((_, n) => n % stride === 0);
      if (this.name === "merge") await this.#mergeAlong(points);
      else if (stroke.isClosed && points.length < 3) showToast("draw a closed line around it", true);
      else await this.#sendStroke(this.name === "add" ? "draw" : this.name, points);
    }
    if (this.overlay.stroke === stroke) this.overlay.update({ stroke: null });
  }

  async #sendStroke(action, points) {
    const { target, overlay } = this;
    const [fullPoints, box] = [points.map(target.toFullPoint), computeBox(points)];
    await target.waitUntilSynced();
    const isNear = (shape) => areBoxesNear(shape.box, box, this.#tolerance);
    await target.sendEdit(action, fullPoints, overlay.dots ? {} : { shapes: overlay.shapes.filter(isNear) });
  }

  async #onClick(point) {
    const { target, overlay, name } = this;
    const [points, tolerance] = [[target.toFullPoint(point)], this.#tolerance];
    await target.waitUntilSynced();
    if (target !== this.target) return;
    if (name === "exclude")
      return findShapeAt(overlay.excludedRegions, point) && target.sendEdit("include", points);
    if (overlay.dots) return this.viewer.zoomBy(4, point);
    if (name === "add") return target.sendEdit("add", points);
    if (!overlay.showsOutlines) return showToast("the outlines are hidden; press O to show them");
    const shape = findShapeAt(overlay.shapes, point, tolerance);
    const selection = { shapes: [shape], tolerance };
    if (name === "split") showToast("draw a line across the object");
    else if (shape?.category === EXCLUDED) showToast("this object is in an excluded region");
    else if (name === "merge") this.#selectForMerge(isCounted(shape) && { id: shape.id, points, tolerance });
    else if (name === "classify" && isCounted(shape))
      target.sendEdit("classify", points, { ...selection, is_positive: !shape.is_positive });
    else if (name === "select" && shape)
      target.sendEdit(shape.category === REJECTED ? "restore" : "reject", points, selection);
  }

  /** The selection persists across planes, so that objects in different slices can be merged. */
  #selectForMerge(second) {
    const [first] = this.overlay.selected;
    this.overlay.update({ selected: second && !first ? [second] : [] });
    if (!first || !second || first.id === second.id) return;
    const tolerance = Math.max(first.tolerance, second.tolerance);
    this.target.sendEdit("merge", [...first.points, ...second.points], {
      shapes: [first, second],
      tolerance,
    });
  }

  async #mergeAlong(points) {
    const { target } = this;
    await target.waitUntilSynced();
    const crossed = new Map();
    for (const point of resampleLine(points, this.#tolerance / TOLERANCE_PX)) {
      const shape = findShapeAt(this.overlay.shapes, point);
      if (isCounted(shape)) crossed.set(shape, [...(crossed.get(shape) ?? []), point]);
    }
    if (crossed.size < 2) return showToast("draw the line through at least two counted objects", true);
    const midpoints = [...crossed.values()].map((inside) => target.toFullPoint(inside[inside.length >> 1]));
    await target.sendEdit("merge", midpoints, { shapes: [...crossed.keys()], tolerance: this.#tolerance });
  }

  #onHover(position) {
    if (!this.target || !this.viewer.layout || this.#stroke) return;
    const shapes = [...CLICK_TOOLS, "merge"].includes(this.name) ? this.overlay.shapes : [];
    const hovered = findShapeAt(shapes, this.viewer.toImagePoint(position), this.#tolerance);
    if (this.overlay.hoveredId !== hovered?.id) this.overlay.update({ hoveredId: hovered?.id });
    const toolCursor = CLICK_TOOLS.includes(this.name) ? "grab" : "crosshair";
    const defaultCursor = this.overlay.dots && this.name !== "exclude" ? "zoom-in" : toolCursor;
    $("#viewer").style.cursor = hovered ? "pointer" : defaultCursor;
  }
}

const getDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

function* resampleLine(points, spacing) {
  for (let n = 1; n < points.length; n++) {
    const [from, to] = [points[n - 1], points[n]];
    const count = Math.ceil(getDistance(from, to) / spacing);
    for (let k = 0; k <= count; k++)
      yield from.map((value, axis) => value + ((to[axis] - value) * k) / count);
  }
}
