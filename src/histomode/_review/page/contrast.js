// The displayed channel, and its black and white values.

import { getJson } from "./api.js";
import { $ } from "./dom.js";

// The user's choices persist from image to image, by channel name.
const limitsByChannel = new Map();
let preferredChannel = null;

export class Contrast {
  #defaults = null;
  #limits = {};
  #isOpen = true;

  constructor(id, image, onChange) {
    Object.assign(this, { id, onChange, names: image.channels });
    this.channel = this.names.includes(preferredChannel)
      ? this.names.indexOf(preferredChannel)
      : image.channel;
  }

  get query() {
    return { channel: this.channel, ...this.#limits };
  }

  async open() {
    $("#channel").replaceChildren(...this.names.map((name, index) => new Option(name, index)));
    $("#channel").hidden = this.names.length < 2;
    $("#channel").onchange = ({ target }) => this.selectChannel(+target.value);
    $("#auto-contrast").onclick = () => this.#setLimits(null);
    for (const name of ["low", "high"]) {
      $(`#${name}`).oninput = $(`#${name}-value`).onchange = ({ target }) => {
        const limits = { ...this.#limits, [name]: target.valueAsNumber };
        if (limits.low < limits.high) this.#setLimits(limits);
        else this.#showLimits();
      };
    }
    await this.#loadChannel(this.channel);
  }

  close() {
    this.#isOpen = false;
    $("#display").hidden = true;
  }

  async selectChannel(channel) {
    if (channel >= this.names.length) return;
    preferredChannel = this.names[channel];
    await this.#loadChannel(channel);
    this.onChange();
  }

  /** The value type is part of the key, since 16-bit limits would show an 8-bit image as black. */
  get #key() {
    return `${this.#defaults.dtype} ${this.names[this.channel]}`;
  }

  async #loadChannel(channel) {
    const defaults = await getJson(`images/${this.id}/contrast`, { channel });
    if (!this.#isOpen) return;
    [this.channel, this.#defaults] = [channel, defaults];
    $("#channel").value = channel;
    $("#display").hidden = !defaults;
    if (defaults) this.#showLimits();
  }

  #setLimits(limits) {
    limitsByChannel.set(this.#key, limits);
    this.#showLimits();
    this.onChange();
  }

  #showLimits() {
    const { low, high } = limitsByChannel.get(this.#key) ?? this.#defaults;
    const [min, max] = [Math.min(low, this.#defaults.min), Math.max(high, this.#defaults.max)];
    const isInteger = !this.#defaults.dtype.startsWith("float");
    this.#limits = { low, high };
    for (const [name, value] of Object.entries(this.#limits)) {
      Object.assign($(`#${name}`), { min, max, step: isInteger ? 1 : "any", value });
      $(`#${name}-value`).value = isInteger ? Math.round(value) : +value.toPrecision(4);
    }
  }
}
