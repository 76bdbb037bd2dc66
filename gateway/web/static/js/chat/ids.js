// The page names what it makes, so that no save has to wait for the answer to another.

export const isStoredAddress = (address) => /^chat_[\w-]+$/.test(address);

/** The time in microseconds and then random digits, as in the server's own ids. */
export function newId(prefix) {
  const hex = (number, digits) => number.toString(16).padStart(digits, "0");
  const random = [...crypto.getRandomValues(new Uint32Array(2))].map((word) => hex(word, 8));
  return `${prefix}_${hex(Date.now() * 1000, 14)}${random.join("")}`;
}

/** When `newId` made it, in milliseconds. */
export const timeOf = (id) => parseInt(id.split("_")[1].slice(0, 14), 16) / 1000;
