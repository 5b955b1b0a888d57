// Zooming of scan images, and toggling of their overlays.

// Returns the lower-case Latin letter or key name of `event` in any keyboard layout, or null if a modifier is held or
// a form field has the focus.
function getShortcutKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input[type=text], select")) return null;
  const isAscii = /^[ -~]+$/.test(event.key);
  return (isAscii ? event.key : event.code.replace(/^Key/, "")).toLowerCase();
}

function setOverlaysVisible(isVisible) {
  document.documentElement.classList.toggle("hide-overlays", !isVisible);
  for (const checkbox of document.querySelectorAll("input.overlays")) checkbox.checked = isVisible;
}

// Shows an enlarged copy of `layers`, centred on the point at `xFraction` of its width and `yFraction` of its height.
function openZoomDialog(layers, xFraction = 0, yFraction = 0) {
  const dialog = Object.assign(document.createElement("dialog"), { className: "zoom" });
  const helpText = Object.assign(document.createElement("p"), { textContent: "O switches the overlays. Esc closes." });
  dialog.append(layers.cloneNode(true), helpText);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  const width = dialog.querySelector(".layers").scrollWidth;
  const height = width * layers.offsetHeight / layers.offsetWidth;
  dialog.scrollTo(xFraction * width - innerWidth / 2, yFraction * height - innerHeight / 2);
}

addEventListener("click", event => {
  const layers = event.target.closest(".layers");
  const dialog = event.target.closest("dialog.zoom");
  if (dialog) {
    dialog.close();
  } else if (layers) {
    const bounds = layers.getBoundingClientRect();
    openZoomDialog(layers, (event.clientX - bounds.left) / bounds.width, (event.clientY - bounds.top) / bounds.height);
  }
});
addEventListener("change", ({ target }) => {
  if (target.matches("input.overlays")) setOverlaysVisible(target.checked);
});
addEventListener("keydown", event => {
  const key = getShortcutKey(event);
  if (key === "o") setOverlaysVisible(document.documentElement.classList.contains("hide-overlays"));
  if (key === "enter" && event.target.matches(".layers")) event.target.click();
});
