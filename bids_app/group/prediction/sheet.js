// Reduce the font size of a sheet with many caveats, groups or long names until it fits on one printed page.
for (const sheet of document.querySelectorAll(".sheet")) {
  const MAX_ASPECT_RATIO = 260 / 180;  // height over width in mm: slightly less than A4 within its margins
  const MIN_FONT_SCALE = 0.5;
  const FONT_SCALE_STEP = 0.04;
  sheet.classList.add("print-layout");
  for (let fontScale = 1; fontScale > MIN_FONT_SCALE; fontScale -= FONT_SCALE_STEP) {
    sheet.style.setProperty("--fit", fontScale);
    if (sheet.offsetHeight <= MAX_ASPECT_RATIO * sheet.offsetWidth) break;
  }
  sheet.classList.remove("print-layout");
}
