// Turns a picture into a model's input, and a tensor into a picture.

const SMALLEST_SIDE = 8;
const LUMA = [0.299, 0.587, 0.114];
const IMAGENET_MEAN = [0.485, 0.456, 0.406];
const IMAGENET_DEVIATION = [0.229, 0.224, 0.225];

/** From a pixel value of 0 to 255, and its colour, to what the model takes. */
export const SCALINGS = {
  bytes: (x) => x,
  signed: (x) => x - 128,
  unit: (x) => x / 255,
  symmetric: (x) => x / 127.5 - 1,
  imagenet: (x, colour) => (x / 255 - IMAGENET_MEAN[colour]) / IMAGENET_DEVIATION[colour],
};

/** An ONNX file does not say how its pixels are scaled, but the calibrated range hints at it. */
export function likelyScaling({ range: [lo, hi] }) {
  if (hi > 64) return lo < -hi / 2 ? "signed" : "bytes";
  if (lo > -0.2) return "unit";
  return hi < 1.5 ? "symmetric" : "imagenet";
}

/** Where a tensor has its pixels, or null if it does not look like a picture. */
export function imageLayout({ shape }) {
  const axes = shape.filter((length) => length !== 1);
  const isPlanar = axes.length === 3 && axes[0] === 3;
  const isColour = isPlanar || (axes.length === 3 && axes[2] === 3);
  const [height, width] = axes.slice(Number(isPlanar));
  if (!(isColour || axes.length === 2) || Math.min(height, width) < SMALLEST_SIDE) return null;
  const channels = isColour ? 3 : 1;
  const place = isPlanar
    ? (pixel, channel) => channel * height * width + pixel
    : (pixel, channel) => pixel * channels + channel;
  return { height, width, channels, place };
}

/** The middle of the picture, resized to the input. What is transparent becomes white. */
export function imageValues(bitmap, port, { scaling, invert, bgr }) {
  const { height, width, channels, place } = imageLayout(port);
  const context = new OffscreenCanvas(width, height).getContext("2d");
  const zoom = Math.max(width / bitmap.width, height / bitmap.height);
  const across = bitmap.width * zoom;
  const down = bitmap.height * zoom;
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, (width - across) / 2, (height - down) / 2, across, down);
  const { data } = context.getImageData(0, 0, width, height);
  const values = new Float64Array(port.size);
  const isWhole = !port.dtype.startsWith("float");
  const [lo, hi] = port.range;
  for (let pixel = 0; pixel < width * height; pixel++) {
    for (let channel = 0; channel < channels; channel++) {
      const colour = bgr ? 2 - channel : channel;
      const level =
        channels === 1
          ? Math.round(LUMA.reduce((sum, share, i) => sum + share * data[4 * pixel + i], 0))
          : data[4 * pixel + colour];
      const x = SCALINGS[scaling](invert ? 255 - level : level, colour);
      values[place(pixel, channel)] = isWhole ? Math.min(Math.max(Math.round(x), lo), hi) : x;
    }
  }
  return values;
}

/** A canvas that shows one sample, from its least value as black to its greatest as white. */
export function picture(sample, layout, bgr = false) {
  const { height, width, channels, place } = layout;
  const values = Float64Array.from(sample, Number);
  const lo = values.reduce((a, b) => Math.min(a, b));
  const span = values.reduce((a, b) => Math.max(a, b)) - lo || 1;
  const image = new ImageData(width, height);
  image.data.fill(255);
  for (let pixel = 0; pixel < width * height; pixel++) {
    for (let colour = 0; colour < 3; colour++) {
      const channel = (bgr ? 2 - colour : colour) % channels;
      image.data[4 * pixel + colour] = (255 * (values[place(pixel, channel)] - lo)) / span;
    }
  }
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
