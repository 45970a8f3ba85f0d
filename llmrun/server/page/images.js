// Holds the images for the next message, which the user has pasted, dropped or picked.

import { byId, element, setText } from "./dom.js";

// Each turn sends all images again, and the browser stores them. So a large file is scaled to what models take at most.
const LARGE_BYTES = 2 ** 20;
const KEPT_PIXELS = 2 ** 22;
const JPEG_QUALITY = 0.92;

let attached = []; // data: URLs
let reading = Promise.resolve(); // of the files that are not among those yet

/** Wires pasting, dropping and the button. */
export function startImages() {
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = ({ target }) => {
    addFiles(target.files);
    target.value = "";
  };
  addEventListener("paste", (event) => {
    // Text that is copied from an office program comes with a picture of itself.
    const { files, types } = event.clipboardData;
    if (!files.length || types.includes("text/rtf")) return;
    event.preventDefault();
    addFiles(files);
  });
  for (const type of ["dragover", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // or the browser would leave the page for the file
      if (type === "drop") addFiles(event.dataTransfer.files);
    });
  }
}

/** Returns whether any image is attached, once all have been read. */
export async function hasImages() {
  await reading;
  return attached.length > 0;
}

/** Returns the attached images, and leaves none attached. */
export function takeImages() {
  const taken = attached;
  setAttached([]);
  return taken;
}

export function picture(url) {
  return element("img", { src: url, alt: "An attached image" });
}

function addFiles(files) {
  setText(byId("composer-error"), "");
  for (const file of [...files]) {
    reading = reading.then(async () => {
      try {
        const url = await dataUrl(await scaledDown(file));
        setAttached([...attached, url]);
      } catch {
        setText(byId("composer-error"), `${file.name} is not an image that this browser reads, or is damaged.`);
      }
    });
  }
}

/** Returns the file, or a JPEG of it if it is large or of a rare kind. It throws if the file is no image. */
async function scaledDown(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= LARGE_BYTES && /jpeg|png|webp|gif/.test(file.type)) return file;
  const scale = Math.min(1, Math.sqrt(KEPT_PIXELS / (bitmap.width * bitmap.height)));
  const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY });
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(blob);
  });
}

function setAttached(urls) {
  attached = urls;
  const buttons = urls.map((url, index) => {
    const onclick = () => setAttached(attached.toSpliced(index, 1));
    return element("button", { type: "button", title: "Remove", ariaLabel: "Remove this image", onclick }, picture(url));
  });
  byId("attached").replaceChildren(...buttons);
}
