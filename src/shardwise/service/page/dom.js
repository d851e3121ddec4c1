// Names and attributes come from the data, so they only ever become text nodes.

export const $ = id => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(child => child !== null && child !== undefined && child !== false));
  return made;
}

export function report(error) {
  if (error?.name === "AbortError") return;
  $("problem").textContent = error?.message ?? "";
  $("problem").hidden = !error?.message;
}

export const clamp = (number, least, most) => Math.min(Math.max(number, least), most);

export const product = numbers => numbers.reduce((one, other) => one * other, 1);

/** The greatest of 1, 2 and 5 times a power of ten that is no more than this. */
export function roundBelow(number) {
  const [first, exponent] = number.toExponential().split("e");
  return Number(`${[5, 2, 1].find(round => round <= Number(first)) ?? 1}e${exponent}`);
}

/** A number as text. One that came from a float32 gets no more digits than that type needs. */
export function digits(number) {
  if (Math.fround(number) !== number || !Number.isFinite(number)) return String(number);
  for (let count = Number.isSafeInteger(number) ? 17 : 1; ; count++) {
    const short = Number(number.toPrecision(count));
    if (Math.fround(short) === number) return String(short);
  }
}

/** The least and the greatest finite value of some arrays, or null. */
export function extent(arrays) {
  let low = Infinity, high = -Infinity;
  for (const values of arrays) {
    for (const value of values) {
      if (value < low && value > -Infinity) low = value;
      if (value > high && value < Infinity) high = value;
    }
  }
  return low <= high ? [low, high] : null;
}
