// The canvas over the image: objects, excluded regions, hot spots, the density map and the current stroke.

import { $ } from "./dom.js";
import {
  areBoxesNear,
  assignColours,
  COUNTED,
  decodeShapes,
  EXCLUDED,
  isCounted,
  MANUAL,
  REJECTED,
} from "./shapes.js";

const theme = getComputedStyle(document.documentElement);
const getColour = (name) => theme.getPropertyValue(`--${name}`);
const COLOURS = ["counted", "rejected", "excluded", "manual"].map(getColour);
const POSITIVE_COLOUR = getColour("positive");
// Red is left out, since it means rejected.
const DISTINCT_COLOURS = [
  "#00e63c",
  "#ff5cf4",
  "#00c8ff",
  "#ffe14d",
  "#9d7bff",
  "#ff9442",
  "#2effd5",
  "#3d6bff",
];
const ROI_COLOUR = "#4d8dff";
const MASK_FILL = "rgb(20 25 30 / 0.45)";
const SHADOW = "rgb(0 0 0 / 0.55)";

export class Overlay {
  showsOutlines = true;
  usesDistinctColours = false;
  #context = $("#overlay-canvas").getContext("2d");
  #isScheduled = false;

  constructor(viewer) {
    this.viewer = viewer;
    viewer.osd.canvas.append(this.#context.canvas); // Over the image, but under the navigator.
    this.clear();
    // Draw in the same animation frame as the image, or the outlines would lag behind it.
    viewer.addEventListener("move", () => this.#draw());
  }

  clear() {
    this.update({ shapes: [], dots: null, excludedRegions: [], hotSpots: [], density: null });
    this.update({ hoveredId: null, focus: null, selected: [], stroke: null, marks: [], field: null });
    this.setRoi(null);
  }

  setRoi(roi) {
    this.update({
      outsideRoi: roi ? decodeShapes(roi.outside) : [],
      regions: roi ? decodeShapes(roi.regions) : [],
    });
  }

  update(changes) {
    Object.assign(this, changes);
    if (this.#isScheduled) return;
    this.#isScheduled = true;
    requestAnimationFrame(() => {
      this.#isScheduled = false;
      this.#draw();
    });
  }

  #draw() {
    const context = this.#context;
    const { x: width, y: height } = this.viewer.size.times(devicePixelRatio).apply(Math.round);
    if (context.canvas.width !== width || context.canvas.height !== height)
      Object.assign(context.canvas, { width, height });
    context.resetTransform();
    context.clearRect(0, 0, width, height);
    if (!this.viewer.layout) return;
    const { scale, x, y } = this.viewer.transform;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.transform(scale, 0, 0, scale, x, y);
    this.screenPixel = 1 / scale;
    if (this.density) this.#drawDensity();
    if (this.showsOutlines) {
      for (const { path } of this.outsideRoi) this.#drawPath(path, ROI_COLOUR, 1.5, MASK_FILL);
      for (const { path } of this.excludedRegions) this.#drawPath(path, COLOURS[EXCLUDED], 1.5, MASK_FILL);
      if (this.dots) this.#drawDots();
      else this.#drawShapes([-x / scale, -y / scale, ...this.viewer.toImagePoint(this.viewer.size)]);
      for (const region of this.regions) this.#drawRegion(region);
      this.hotSpots.forEach((spot, index) => this.#drawHotSpot(spot, index + 1));
    }
    if (this.field) this.#drawField(this.field);
    for (const mark of this.marks) this.#drawMark(mark);
    if (this.focus) this.#drawFocus(this.focus.box);
    if (this.stroke) this.#drawStroke(this.stroke);
  }

  #drawPath(path, colour, width, fill) {
    const context = this.#context;
    if (fill) {
      context.fillStyle = fill;
      context.fill(path, "evenodd");
    }
    context.strokeStyle = colour;
    context.lineWidth = width * this.screenPixel;
    context.stroke(path);
  }

  #drawShapes(view) {
    // A line of one screen pixel is drawn many times faster than a wider one.
    const width = this.shapes.length > 800 ? 0.999 / devicePixelRatio : this.screenPixel > 2 ? 1 : 1.5;
    if (this.usesDistinctColours && !this.shapes[0]?.colour) assignColours(this.shapes, DISTINCT_COLOURS);
    for (const shape of this.shapes.filter(({ box }) => areBoxesNear(box, view))) {
      const { id, category, path, box } = shape;
      const isDistinct = this.usesDistinctColours && isCounted(shape);
      const isPositive = shape.is_positive && isCounted(shape);
      const colour = isDistinct ? shape.colour : isPositive ? POSITIVE_COLOUR : COLOURS[category];
      const fill = isDistinct && `${colour}40`; // Not for positive objects, where a tint would pass for stain.
      if (this.selected.some((selection) => selection.id === id))
        this.#drawPath(path, "#fff", 2.5, "rgb(0 200 255 / 0.45)");
      else if (id === this.hoveredId) this.#drawPath(path, colour, 2.5, "rgb(255 255 255 / 0.25)");
      else this.#drawPath(path, colour, category === MANUAL ? 2 : isPositive ? 1.5 * width : width, fill);
      if (category === REJECTED) this.#drawCross(box);
      if (category === MANUAL && shape.component_count > 1) this.#drawGroupFrame(box);
    }
  }

  #drawRegion({ path, name, label_point: [x, y] }) {
    this.#drawPath(path, ROI_COLOUR, 1.5);
    this.#drawLabel(name, x, y, ROI_COLOUR);
  }

  /** Draw the counting frame, and dim everything outside it. */
  #drawField([left, top, right, bottom]) {
    const [frame, outside] = [new Path2D(), new Path2D()];
    frame.rect(left, top, right - left, bottom - top);
    outside.rect(0, 0, ...this.viewer.layout.size.toReversed());
    outside.addPath(frame);
    this.#drawPath(outside, "transparent", 1, "rgb(20 25 30 / 0.25)");
    this.#drawPath(frame, SHADOW, 3.5);
    this.#drawPath(frame, "#ffe14d", 1.5);
  }

  #drawMark([x, y]) {
    const circle = new Path2D();
    circle.arc(x, y, 5 * this.screenPixel, 0, 2 * Math.PI);
    this.#drawPath(circle, "#14191e", 1.5, COLOURS[COUNTED]);
  }

  #drawLabel(text, x, y, borderColour) {
    const context = this.#context;
    context.save();
    context.transform(this.screenPixel, 0, 0, this.screenPixel, x, y);
    Object.assign(context, { font: "bold 11px sans-serif", textAlign: "center", lineWidth: 1.5 });
    const [badge, width] = [new Path2D(), context.measureText(text).width + 12];
    badge.roundRect(-width / 2, -9, width, 18, 9);
    Object.assign(context, { fillStyle: "#1d252c", strokeStyle: borderColour });
    context.fill(badge);
    context.stroke(badge);
    context.fillStyle = "#fff";
    context.fillText(text, 0, 4);
    context.restore();
  }

  /** A dashed frame shows that disconnected components are one object. */
  #drawGroupFrame(box) {
    this.#context.setLineDash([5 * this.screenPixel, 4 * this.screenPixel]);
    this.#drawPath(this.#makeFrame(box, 4), COLOURS[MANUAL], 1.5);
    this.#context.setLineDash([]);
  }

  #makeFrame([left, top, right, bottom], marginPx) {
    const [frame, margin] = [new Path2D(), marginPx * this.screenPixel];
    const [width, height] = [right - left + 2 * margin, bottom - top + 2 * margin];
    frame.roundRect(left - margin, top - margin, width, height, 2 * margin);
    return frame;
  }

  /** A cross identifies a rejected object without relying on colour. */
  #drawCross([left, top, right, bottom]) {
    const size = Math.min(10 * this.screenPixel, Math.max(right - left, bottom - top));
    const [x, y] = [(left + right - size) / 2, (top + bottom - size) / 2];
    const cross = new Path2D(`M${x} ${y}l${size} ${size}m0 ${-size}l${-size} ${size}`);
    this.#drawPath(cross, "#fff", 4);
    this.#drawPath(cross, COLOURS[REJECTED], 2);
  }

  #drawDots() {
    const { dots, properties } = this.dots;
    const { category: categories, is_positive: isPositive } = properties;
    // The dots of counted objects would hide the density map.
    for (const category of this.density ? [MANUAL, REJECTED] : [COUNTED, EXCLUDED, MANUAL, REJECTED]) {
      const size = (category === MANUAL || category === REJECTED ? 5 : 2) * this.screenPixel;
      for (let n = 0; n < categories.length; n++) {
        if (categories[n] !== category) continue;
        this.#context.fillStyle =
          category === COUNTED && isPositive?.[n] ? POSITIVE_COLOUR : COLOURS[category];
        this.#context.fillRect(dots[2 * n] - size / 2, dots[2 * n + 1] - size / 2, size, size);
      }
    }
  }

  #drawDensity() {
    const { bitmap, blockPx } = this.density;
    const [height, width] = this.viewer.layout.size;
    this.#context.globalAlpha = 0.7;
    this.#context.drawImage(bitmap, 0, 0, width / blockPx, height / blockPx, 0, 0, width, height);
    this.#context.globalAlpha = 1;
  }

  #drawHotSpot({ x, y, radius }, rank) {
    const circle = new Path2D();
    circle.arc(x, y, radius, 0, 2 * Math.PI);
    this.#drawPath(circle, "rgb(255 255 255 / 0.8)", 4.5);
    this.#drawPath(circle, "#1d252c", 2);
    this.#drawLabel(rank, x, y - radius, "#fff");
  }

  #drawFocus(box) {
    this.#drawPath(this.#makeFrame(box, 10), SHADOW, 4.5);
    this.#drawPath(this.#makeFrame(box, 10), "#ffe14d", 2.5);
  }

  #drawStroke({ points, isClosed, category }) {
    const line = new Path2D(`M${points.join("L")}${isClosed ? "Z" : ""}`);
    this.#drawPath(line, SHADOW, 4, isClosed && "rgb(255 255 255 / 0.18)");
    this.#drawPath(line, COLOURS[category], 2);
  }
}
