// All versions of a conversation's messages. Each names its `parent`, and the empty id is the conversation's start.

export class Tree {
  #byId = new Map(); // oldest first, so a parent comes before its children
  #children = new Map();

  get all() {
    return [...this.#byId.values()];
  }

  get isEmpty() {
    return !this.#byId.size;
  }

  /** A message that is here already stays the same object, so it is not drawn again. */
  add(message) {
    if (this.#byId.has(message.id)) return;
    this.#byId.set(message.id, message);
    this.#children.set(message.parent, [...this.childrenOf(message.parent), message]);
  }

  childrenOf(id) {
    return this.#children.get(id) ?? [];
  }

  pathTo(id) {
    const path = [];
    for (let message = this.#byId.get(id); message; message = this.#byId.get(message.parent)) path.push(message);
    return path.reverse();
  }

  /** The id of the last message that was written in this one's branch. */
  newestBelow({ id }) {
    const branch = new Set([id]);
    for (const message of this.#byId.values()) if (branch.has(message.parent)) branch.add(message.id);
    return [...branch].at(-1);
  }
}
