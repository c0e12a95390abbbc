// The deep-zoom viewer. Outside this module, positions are in pixels of the current layout.

import { makeUrl } from "./api.js";
import { $ } from "./dom.js";

const MAX_SCALE_BAR_PX = 140;
const MAX_ZOOM = 24; // Screen pixels per image pixel.
const MIN_NAVIGATOR_IMAGE_SIZE_PX = 4000;
const NAVIGATOR_SIZE_PX = 200;
const MIN_DRAG_PX = 6;
const LOAD_TIMEOUT_MS = 1500;

/** Dispatches "move" when the view changes, and "tap" with the image point of a click. */
export class Viewer extends EventTarget {
  layout = null;
  /** The [left, top, right, bottom] that `fitImage` shows. Null is the whole image. */
  homeBox = null;
  /** Whether the pointer has moved since it was pressed. */
  isDragging = false;
  #layers = new Map();
  #generation = 0;
  #isFitted = false;

  constructor() {
    super();
    const gestures = { clickToZoom: false, dblClickToZoom: false, flickEnabled: false };
    this.osd = OpenSeadragon({
      element: $("#viewer"),
      drawer: "canvas",
      showNavigationControl: false,
      showNavigator: true,
      navigatorAutoFade: false,
      navigatorBackground: "#14191e",
      navigatorBorderColor: "#4a5560",
      navigatorDisplayRegionColor: "#2f9bf0",
      navigatorWidth: NAVIGATOR_SIZE_PX,
      navigatorHeight: NAVIGATOR_SIZE_PX,
      navigatorOpacity: 1,
      keyboardNavEnabled: false,
      tabIndex: "",
      animationTime: 0.35,
      immediateRender: true,
      maxZoomPixelRatio: MAX_ZOOM,
      minZoomImageRatio: 0.7,
      zoomPerScroll: 1.3,
      imageLoaderLimit: 4, // Leaves two of the browser's six connections free for edits.
      timeout: 120000,
      gestureSettingsMouse: gestures,
      gestureSettingsTouch: gestures,
      gestureSettingsPen: gestures,
    });
    this.osd.addHandler("viewport-change", () => this.#onMove());
    for (const name of ["canvas-drag", "canvas-scroll", "canvas-pinch"]) {
      this.osd.addHandler(name, () => (this.#isFitted = false));
    }
    // OpenSeadragon sets its own zoom just after this event.
    this.osd.addHandler("after-resize", () =>
      queueMicrotask(() => (this.#isFitted ? this.fitImage(true) : this.#onMove())),
    );
    this.#addPointerHandlers();
    $("#zoom-in").onclick = () => this.zoomBy(2);
    $("#zoom-out").onclick = () => this.zoomBy(0.5);
    $("#fit").onclick = () => this.fitImage();
    this.#onMove();
  }

  /** Unlike in OpenSeadragon, a press without movement is a click whatever its duration. */
  #addPointerHandlers() {
    let origin = null;
    this.osd.addHandler("canvas-press", ({ position }) => ([origin, this.isDragging] = [position, false]));
    this.osd.addHandler("canvas-drag", ({ position }) => {
      this.isDragging ||= position.distanceTo(origin ?? position) > MIN_DRAG_PX;
    });
    this.osd.addHandler("canvas-click", ({ position }) => {
      if (this.layout && !this.isDragging)
        this.dispatchEvent(new CustomEvent("tap", { detail: this.toImagePoint(position) }));
    });
  }

  /** Open an image without layers. Interpolation is off from a zoom of `maxSmoothZoom`. */
  open(id, layout, tileSizePx, maxSmoothZoom) {
    this.close();
    Object.assign(this, { id, layout, tileSizePx, maxSmoothZoom });
    const [height, width] = layout.size.map((length) =>
      Math.max(30, (NAVIGATOR_SIZE_PX * length) / Math.max(...layout.size)),
    );
    this.osd.navigator.setWidth(Math.round(width));
    this.osd.navigator.setHeight(Math.round(height));
    this.osd.viewport.maxZoomLevel = Math.max(1, (MAX_ZOOM * layout.size[1]) / this.size.x);
    this.fitImage(true);
  }

  close() {
    this.#generation++;
    this.#layers.clear();
    this.osd.close();
    this.layout = null;
    this.#onMove();
  }

  /** Show these layers, bottom first. The old ones stay until these have loaded, to avoid flicker. */
  async setLayers(layers) {
    const generation = this.#generation;
    const isFirst = !this.#layers.size;
    const items = await Promise.all(layers.map((layer) => this.#addLayer(layer, isFirst)));
    if (generation !== this.#generation) return;
    if (isFirst) this.fitImage(true);
    else await Promise.all(items.map(waitUntilLoaded));
    if (generation !== this.#generation) return;
    for (const old of this.#layers.values()) this.osd.world.removeItem(old);
    this.#layers = new Map(layers.map(({ name }, n) => [name, items[n]]));
    layers.forEach(({ name, getOpacity }) => this.setOpacity(name, getOpacity()));
  }

  setOpacity(name, opacity) {
    this.#layers.get(name)?.setOpacity(opacity);
  }

  get size() {
    return this.osd.viewport.getContainerSize();
  }

  /** Screen position = image position × scale + (x, y). */
  get transform() {
    const bounds = this.osd.viewport.getBounds(true);
    const perUnit = this.size.x / bounds.width;
    return { scale: perUnit / this.layout.size[1], x: -bounds.x * perUnit, y: -bounds.y * perUnit };
  }

  /** The visible window at the end of the current animation. */
  get window() {
    const { x, y, width, height } = this.osd.viewport.getBounds().times(this.layout.size[1]);
    return { left: x, top: y, right: x + width, bottom: y + height, downsample: width / this.size.x };
  }

  containsBox([left, top, right, bottom]) {
    const view = this.window;
    return left >= view.left && top >= view.top && right <= view.right && bottom <= view.bottom;
  }

  toImagePoint(position) {
    const { scale, x, y } = this.transform;
    return [(position.x - x) / scale, (position.y - y) / scale];
  }

  showBox([left, top, right, bottom], immediately = false) {
    const box = new OpenSeadragon.Rect(left, top, right - left, bottom - top).times(1 / this.layout.size[1]);
    this.#isFitted = false;
    this.osd.viewport.fitBounds(box, immediately);
    this.#onMove();
  }

  showAround([x, y], radius) {
    this.showBox([x - radius, y - radius, x + radius, y + radius]);
  }

  fitImage(immediately = false) {
    if (!this.layout) return;
    const [height, width] = this.layout.size;
    this.showBox(this.homeBox ?? [-0.02 * width, -0.02 * height, 1.02 * width, 1.02 * height], immediately);
    this.#isFitted = true;
  }

  zoomBy(factor, point) {
    const centre = point && new OpenSeadragon.Point(...point).divide(this.layout.size[1]);
    this.#isFitted = false;
    this.osd.viewport.zoomBy(factor, centre).applyConstraints();
  }

  panBy(dx, dy) {
    const { width, height } = this.osd.viewport.getBounds();
    this.#isFitted = false;
    this.osd.viewport.panBy(new OpenSeadragon.Point((dx * width) / 2, (dy * height) / 2)).applyConstraints();
  }

  #addLayer({ name, query, getOpacity }, isFirst) {
    const [height, width] = this.layout.size;
    const maxLevel = Math.ceil(Math.log2(Math.max(width, height)));
    const path = `images/${this.id}/${name}`;
    const tileSource = {
      width,
      height,
      tileSize: this.tileSizePx,
      maxLevel,
      minLevel: Math.min(maxLevel, Math.log2(this.tileSizePx)),
      getTileUrl: (level, x, y) => makeUrl(`${path}/${maxLevel - level}/${x}/${y}`, query),
      hasTransparency: () => name !== "image" && name !== "smoothed",
    };
    return new Promise((resolve) => {
      const success = ({ item }) => resolve(item);
      const opacity = isFirst ? getOpacity() : 0;
      this.osd.addTiledImage({ tileSource, opacity, preload: true, success, error: success });
    });
  }

  #onMove() {
    $("#scale").hidden = !this.layout;
    const maxLength = this.layout && Math.max(...this.layout.size);
    const isZoomedIn =
      maxLength > MIN_NAVIGATOR_IMAGE_SIZE_PX &&
      this.osd.viewport.getZoom(true) > 1.2 * this.osd.viewport.getHomeZoom();
    this.osd.navigator.element.style.visibility = isZoomedIn ? "visible" : "hidden";
    if (this.layout) {
      const { scale } = this.transform;
      this.#drawScaleBar(scale);
      const isSmooth = scale < this.maxSmoothZoom;
      if (this.isSmooth !== isSmooth) this.osd.drawer.setImageSmoothingEnabled((this.isSmooth = isSmooth));
    }
    this.dispatchEvent(new Event("move"));
  }

  #drawScaleBar(scale) {
    const size = this.layout.pixel_size_um;
    const maxLength = (MAX_SCALE_BAR_PX / scale) * (size ?? 1);
    const power = 10 ** Math.floor(Math.log10(maxLength));
    const length = power * ([5, 2].find((factor) => factor * power <= maxLength) ?? 1);
    const [value, unit] = !size ? [length, "px"] : length >= 1000 ? [length / 1000, "mm"] : [length, "µm"];
    $("#scale span").textContent = `${+value.toPrecision(1)} ${unit}`;
    $("#scale i").style.width = `${(MAX_SCALE_BAR_PX * length) / maxLength}px`;
  }
}

function waitUntilLoaded(item) {
  return new Promise((resolve) => {
    item?.whenFullyLoaded(resolve);
    setTimeout(resolve, LOAD_TIMEOUT_MS);
  });
}
