// The displayed layout, plane and layers.

import { coalesceCalls } from "./api.js";
import { Contrast } from "./contrast.js";
import { $, createSwatch, fillSection, html } from "./dom.js";

/** Settings that persist from image to image. */
export const preferences = { showsOverlay: true, opacity: null, layout: null, hiddenMasks: new Set() };

/** Dispatches "plane" when the layout or the position changes. */
export class Display extends EventTarget {
  #isOpen = true;

  constructor(id, { image, overlay, masks = [] }, viewer) {
    super();
    Object.assign(this, { id, image, overlay, masks, viewer, position: {} });
    for (const [axis, size] of Object.entries(image.sizes))
      this.position[axis] = axis === "T" ? 0 : size >> 1;
    this.reloadLayers = coalesceCalls(() => this.#isOpen && viewer.setLayers(this.#listLayers()));
    this.contrast = new Contrast(id, image, this.reloadLayers);
  }

  async open() {
    const { layouts } = this.image;
    if (this.overlay !== "outlines")
      $("#opacity").value = preferences.opacity ??= this.overlay === "classes" ? 0.45 : 1;
    $("#opacity").oninput = ({ target }) => {
      preferences.opacity = target.valueAsNumber;
      this.applyOpacity();
    };
    const buttons = layouts.map(({ name }, n) => html.button({ onclick: () => this.#selectLayout(n) }, name));
    $("#layouts").replaceChildren(...buttons);
    $("#layouts").hidden = layouts.length < 2;
    fillSection("#masks", "div", this.masks.map(this.#createMaskToggle));
    await this.contrast.open();
    const preferred = layouts.findIndex(({ name }) => name === preferences.layout);
    if (this.#isOpen) this.#selectLayout(Math.max(0, preferred));
  }

  close() {
    this.#isOpen = false;
    this.contrast.close();
    this.viewer.close();
    $("#planes").hidden = $("#layouts").hidden = true;
    $("#orientation").replaceChildren();
  }

  /** The axes that are not in the plane. */
  get leadingAxes() {
    const { sizes, layouts } = this.image;
    return Object.keys(sizes).filter((axis) => !layouts[this.layout].axes.includes(axis));
  }

  /** The query parameters that identify the plane. */
  get query() {
    return { layout: this.layout, ...this.position };
  }

  moveTo(changes) {
    const moved = Object.entries(changes)
      .map(([axis, index]) => [axis, Math.max(0, Math.min(index, this.image.sizes[axis] - 1))])
      .filter(([axis, index]) => index !== this.position[axis]);
    Object.assign(this.position, Object.fromEntries(moved));
    if (moved.length) this.#showPlane();
  }

  /** Move along T if `isTime` and otherwise along the slice axis, or along the only leading axis. */
  stepPlane(direction, isTime) {
    const axis = this.leadingAxes.find((name) => (name === "T") === isTime) ?? this.leadingAxes[0];
    if (axis) this.moveTo({ [axis]: this.position[axis] + direction });
  }

  applyOpacity() {
    for (const { name, getOpacity } of this.#listLayers()) this.viewer.setOpacity(name, getOpacity());
  }

  #listLayers() {
    const intensityQuery = { ...this.query, ...this.contrast.query };
    const layers = [{ name: "image", query: intensityQuery, getOpacity: () => 1 }];
    if (this.overlay !== "outlines") {
      const getOpacity = () => preferences.showsOverlay * (this.image.has_source ? preferences.opacity : 1);
      const query = this.overlay === "classes" ? this.query : intensityQuery;
      layers.push({ name: this.overlay, query, getOpacity });
    }
    for (const { name } of this.masks) {
      const getOpacity = () => +(preferences.showsOverlay && !preferences.hiddenMasks.has(name));
      layers.push({ name, query: this.query, getOpacity });
    }
    return layers;
  }

  #createMaskToggle = ({ name, title, colour }) => {
    const onchange = ({ target }) => {
      preferences.hiddenMasks[target.checked ? "delete" : "add"](name);
      this.applyOpacity();
    };
    const checkbox = html.input({ type: "checkbox", checked: !preferences.hiddenMasks.has(name), onchange });
    return html.label({}, createSwatch(colour), title, checkbox);
  };

  #selectLayout(index) {
    const layout = this.image.layouts[(this.layout = index)];
    preferences.layout = layout.name;
    [...$("#layouts").children].forEach((button, n) => (button.ariaPressed = String(n === index)));
    $("#orientation").replaceChildren(
      ...[...layout.orientation_labels].map((letter) => html.span({}, letter)),
    );
    const sliders = this.leadingAxes.map((axis) => {
      const oninput = ({ target }) => this.moveTo({ [axis]: target.valueAsNumber });
      const slider = html.input({ type: "range", name: axis, max: this.image.sizes[axis] - 1, oninput });
      return html.label({}, axis === "T" ? "Time" : "Slice", slider, html.output());
    });
    $("#planes").replaceChildren(...sliders);
    $("#planes").hidden = !sliders.length;
    this.viewer.open(this.id, layout, this.image.tile_size_px, this.overlay === "outlines" ? 8 : 2);
    this.#showPlane();
  }

  #showPlane() {
    for (const slider of document.querySelectorAll("#planes input")) {
      slider.value = this.position[slider.name];
      slider.nextSibling.value = `${this.position[slider.name] + 1} of ${this.image.sizes[slider.name]}`;
    }
    this.reloadLayers();
    this.dispatchEvent(new Event("plane"));
  }
}
