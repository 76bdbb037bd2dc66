// A click may put another control under the pointer, as Send does with Stop. A double click is not meant for that one.

let firstName = null;

/** Listens in the capturing phase. Controls are compared by name, because some are drawn anew after each click. */
export function dropStrayClick(event) {
  const control = event.target.closest("button, a");
  const name = control && (control.ariaLabel ?? control.textContent);
  if (event.detail < 2) firstName = name;
  if (!control || name === firstName) return;
  event.preventDefault();
  event.stopPropagation();
}
