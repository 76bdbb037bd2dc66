// How the images of a message or a draft look.

import { element, following, iconButton } from "../dom.js";
import { imageUrl } from "./image-store.js";

export class Gallery {
  node = element("div", { class: "gallery" });
  #images = null;

  /** With `onChange`, each image can be removed, and that is given the rest. */
  show(images, chatId, onChange = null) {
    if (images === this.#images) return;
    this.#images = images;
    const without = (image) => () => onChange(images.filter((other) => other !== image));
    const tiles = images.map((image) =>
      element("div", {}, [picture(image, chatId), onChange && iconButton("close", `Remove ${image.name}`, without(image))]),
    );
    this.node.replaceChildren(...tiles);
  }
}

/** An image goes in only when its size is known, so that the thread can stay at its end. */
function picture({ id, name }, chatId) {
  const holder = element("span");
  const replaceWith = (node) => following(holder.closest(".scroller"), () => holder.replaceWith(node));
  const load = async () => {
    const src = await imageUrl(id, chatId);
    if (!src) throw new Error("The server does not have it.");
    const image = element("img", { src, alt: name, title: name });
    await image.decode();
    replaceWith(image);
  };
  load().catch((error) => replaceWith(element("span", { class: "muted" }, `${name} cannot be shown. ${error.message}`)));
  return holder;
}
