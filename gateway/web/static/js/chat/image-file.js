// From a user's file to a data URL that the server takes. Every request repeats all of a conversation's images, so a
// large one is drawn again as a smaller JPEG. So is one in a format that only the browser reads.

const MAX_FILE_MB = 64;
const UNTOUCHED_BYTES = 2 * 2 ** 20;
const UNTOUCHED_PIXELS = 16e6;
const REDRAWN_PIXELS = 4e6;
const JPEG_QUALITY = 0.9;
// A file's name, and so the type that the browser gives it, may be wrong.
const SIGNATURES = { png: /^\x89PNG/, jpeg: /^\xff\xd8\xff/, gif: /^GIF8/, webp: /^RIFF.{4}WEBP/s };

export async function dataUrlOf(file) {
  if (file.size > MAX_FILE_MB * 2 ** 20) throw new Error(`${file.name} is larger than ${MAX_FILE_MB} MB.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  try {
    const format = await formatOf(file);
    const isSmall = file.size <= UNTOUCHED_BYTES && bitmap.width * bitmap.height <= UNTOUCHED_PIXELS;
    return await asDataUrl(format && isSmall ? new Blob([file], { type: `image/${format}` }) : await redrawn(bitmap));
  } finally {
    bitmap.close();
  }
}

async function formatOf(file) {
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 12).arrayBuffer()));
  return Object.keys(SIGNATURES).find((format) => SIGNATURES[format].test(start));
}

/** The bitmap is already turned as its EXIF data says. What is transparent becomes white. */
function redrawn(bitmap) {
  const scale = Math.min(1, Math.sqrt(REDRAWN_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.floor(scale * side)));
  const context = new OffscreenCanvas(width, height).getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return context.canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY });
}

function asDataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
