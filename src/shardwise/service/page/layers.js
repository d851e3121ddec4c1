// The layers of a picture, the controls of each, and laying them over one another.

import { ColorBar } from "./colorbar.js";
import { labelShades } from "./colors.js";
import { element } from "./dom.js";
import { Layer } from "./layer.js";

const BACKDROP = "#202428", MOST_ON = 6, LABEL_OPACITY = 0.5;

/** The channels that show at first: those that the image calls active, but not too many. */
export function usualChannels(channels, count) {
  const all = Array.from({ length: count }, (_, at) => at), active = all.filter(at => channels[at]?.active !== false);
  return (active.length ? active : all).slice(0, MOST_ON);
}

function stripes(context) {
  const canvas = element("canvas", { width: 12, height: 12 }), own = canvas.getContext("2d");
  Object.assign(own, { fillStyle: "#401018", strokeStyle: "#e03040", lineWidth: 3 }).fillRect(0, 0, 12, 12);
  own.stroke(new Path2D("M-6 6L6-6M0 12L12 0M6 18L18 6"));
  return context.createPattern(canvas, "repeat");
}

export class Layers {
  #scratch = element("canvas");
  controls = [];

  /** `redraw` follows a change of colors, and `update` that of a switch. */
  constructor(view, labels, redraw, update) {
    const { model, choices, plane, indexes } = view, { channelAxis, axes } = model;
    Object.assign(this, { view, redraw, update });
    const isAcross = channelAxis !== null && !plane.includes(channelAxis);
    this.overlaid = isAcross && model.overlays ? channelAxis : null;
    this.slidingChannel = isAcross && !model.overlays ? channelAxis : null;
    if (this.overlaid === null) {
      this.channels = [this.#single(isAcross ? indexes[channelAxis] : null)];
    } else {
      const { length } = axes[channelAxis], usual = usualChannels(model.channels, length);
      this.channels = Array.from({ length }, (_, at) => this.#channel(at, usual.includes(at)));
    }
    this.labels = labels.flatMap(label => this.#label(label));
    this.all = [...this.channels, ...this.labels];
  }

  #colorBar(layer, channel, isOneOfMany) {
    const inSight = range => layer.summary(range), changed = this.redraw;
    return layer.bar = layer.colors = new ColorBar(this.view.model, this.view.choices, { channel, isOneOfMany, inSight, changed });
  }

  #single(channel) {
    const { model } = this.view, layer = new Layer(this.view, model), name = model.channels.length === 1 && model.channels[0]?.label;
    if (model.label) {
      layer.colors = { style: "labels", shade: labelShades(model.label.colors) };
    } else if (model.colorAxis === null) {
      const row = this.#colorBar(layer, channel, false).element;
      if (name) row.prepend(element("span", { className: "name" }, String(name)));
      this.controls.push(row);
    }
    return layer;
  }

  #switch(layer, key, isUsual) {
    const { choices } = this.view;
    layer.isOn = choices.query.has(key) ? choices.query.get(key) === "1" : isUsual;
    const onchange = ({ target }) => {
      choices.set(key, Number(layer.isOn = target.checked));
      this.update();
    };
    return element("label", { className: "name" }, element("input", { type: "checkbox", checked: layer.isOn, onchange }), ` ${layer.name}`);
  }

  #channel(at, isUsual) {
    const { model } = this.view, layer = new Layer(this.view, model, { [model.channelAxis]: at });
    layer.name = String(model.channels[at]?.label || `channel ${at}`);
    const row = this.#colorBar(layer, at, true).element;
    row.prepend(this.#switch(layer, `on${at}`, isUsual));
    this.controls.push(row);
    return layer;
  }

  #label({ name, problem, ...source }) {
    const fits = !problem && this.view.plane.every(axis => source.over.includes(axis));
    if (!fits) {
      this.controls.push(element("div", { className: "row quiet" }, `The labels ${name} are not shown: ${problem ?? "they lack an axis of this plane"}`));
      return [];
    }
    const { overlaid } = this, layer = new Layer(this.view, source, overlaid === null ? {} : { [overlaid]: 0 });
    Object.assign(layer, { name, colors: { style: "labels", shade: labelShades(source.colors) } });
    this.controls.push(element("div", { className: "row" }, this.#switch(layer, `labels:${name}`, true), element("span", { className: "quiet" }, "labels")));
    return layer;
  }

  stepped(axis) {
    for (const { bar } of this.channels) {
      if (axis === this.slidingChannel) bar?.useChannel(this.view.indexes[axis]);
      bar?.stepped();
    }
  }

  /** Lets each range follow what is in sight. */
  follow(isFinal) {
    for (const layer of this.channels) {
      if (layer.bar && !layer.bar.isSet) layer.bar.follow(layer.summary(layer.bar.range), isFinal);
    }
  }

  /** Channels add up like light, labels lie half transparent on top, and what failed is striped. */
  draw(canvas, isBusy) {
    const context = canvas.getContext("2d"), { width, height } = canvas, scratch = this.#scratch;
    const lay = (layer, how) => {
      const own = Object.assign(scratch, { width, height }).getContext("2d");
      layer.draw(Object.assign(own, { imageSmoothingEnabled: false }), isBusy);
      context.save();
      Object.assign(context, how).drawImage(scratch, 0, 0);
      context.restore();
    };
    Object.assign(context, { fillStyle: BACKDROP, imageSmoothingEnabled: false }).fillRect(0, 0, width, height);
    if (this.overlaid === null) {
      this.channels[0].draw(context, isBusy);
    } else {
      const { camera } = this.view, [[top, left], [bottom, right]] = [[0, 0], camera.size].map(place => camera.pixelAt(place).map(Math.round));
      Object.assign(context, { fillStyle: "black" }).fillRect(left, top, right - left, bottom - top);
      for (const layer of this.channels) if (layer.isOn) lay(layer, { globalCompositeOperation: "lighter" });
    }
    for (const layer of this.labels) if (layer.isOn) lay(layer, { globalAlpha: LABEL_OPACITY });
    for (const layer of this.all) layer.draw(context, isBusy, this.broken ??= stripes(context));
    for (const layer of this.channels) layer.bar?.tellClipping(layer.bar.isSet && !isBusy ? layer.summary(layer.bar.range) : {});
  }
}
