// Polygons from the server as canvas paths: decoding, hit tests and colouring.

export const [COUNTED, REJECTED, EXCLUDED, MANUAL] = [0, 1, 2, 3];

const NEIGHBOUR_DISTANCE_PX = 4;
const hitTestContext = document.createElement("canvas").getContext("2d");

export const isCounted = (shape) => shape?.category === COUNTED || shape?.category === MANUAL;

/** Return whether two [left, top, right, bottom] boxes are at most `distance` apart. */
export const areBoxesNear = (a, b, distance = 0) =>
  Math.max(a[0] - b[2], a[1] - b[3], b[0] - a[2], b[1] - a[3]) <= distance;

export function computeBox(points) {
  const [x, y] = [0, 1].map((axis) => points.map((point) => point[axis]));
  return [Math.min(...x), Math.min(...y), Math.max(...x), Math.max(...y)];
}

/** Convert flat ring lists to one shape per polygon: a path, a box and that polygon's `properties`. */
export function decodeShapes({ vertices, ring_lengths, polygon_indices, properties = {} }) {
  const shapes = new Map();
  let offset = 0;
  polygon_indices.forEach((index, ring) => {
    if (!shapes.has(index)) {
      const values = Object.entries(properties).map(([name, column]) => [name, column[index]]);
      const box = [Infinity, Infinity, -Infinity, -Infinity];
      shapes.set(index, { ...Object.fromEntries(values), path: new Path2D(), box });
    }
    const shape = shapes.get(index);
    for (let vertex = 0; vertex < ring_lengths[ring]; vertex++, offset += 2) {
      const [x, y] = [vertices[offset], vertices[offset + 1]];
      const [left, top, right, bottom] = shape.box;
      shape.box = [Math.min(left, x), Math.min(top, y), Math.max(right, x), Math.max(bottom, y)];
      shape.path[vertex ? "lineTo" : "moveTo"](x, y);
    }
    shape.path.closePath();
  });
  return [...shapes.values()];
}

/** Return the shape that contains a point, or else one within `tolerance`. Rejected shapes come last. */
export function findShapeAt(shapes, [x, y], tolerance = 0) {
  const candidates = shapes
    .filter(({ box }) => areBoxesNear(box, [x, y, x, y], tolerance))
    .sort((a, b) => (a.category === REJECTED) - (b.category === REJECTED));
  Object.assign(hitTestContext, { lineWidth: 2 * tolerance, lineJoin: "round" });
  return (
    candidates.find(({ path }) => hitTestContext.isPointInPath(path, x, y, "evenodd")) ??
    candidates.find(({ path }) => tolerance && hitTestContext.isPointInStroke(path, x, y))
  );
}

/** Greedy graph colouring: set each shape's `colour` to one that no earlier neighbour has, if one is left. */
export function assignColours(shapes, palette) {
  shapes.forEach((shape, index) => {
    const isNeighbour = (other, n) => n < index && areBoxesNear(shape.box, other.box, NEIGHBOUR_DISTANCE_PX);
    const used = shapes.filter(isNeighbour).map(({ colour }) => colour);
    // Starting from the ID keeps most colours the same while panning.
    const candidates = palette.map((_, n) => palette[(shape.id + n) % palette.length]);
    shape.colour = candidates.find((colour) => !used.includes(colour)) ?? candidates[0];
  });
}
