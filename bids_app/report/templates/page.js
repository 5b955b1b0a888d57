// Behaviour of every page: download buttons for figures and tables, table fitting, and printing of closed sections.

function downloadFile(fileName, blob) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: fileName });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// Prefixes an apostrophe to `text` that a spreadsheet would evaluate as a formula, like `files.escape_formula`.
function escapeFormula(text) {
  return /^([=@\t\r]|[+-](?![\d.]+(e[+-]\d+)?%?$).)/.test(text) ? `'${text}` : text;
}

(() => {
  const getText = node => node.textContent.replace(/\s+/g, " ").trim();
  const isSvg = image => image.src.startsWith("data:image/svg");

  function downloadTable(table, fileStem) {
    const formatCell = cell => `"${escapeFormula(getText(cell)).replaceAll('"', '""')}"` + ",".repeat(cell.colSpan - 1);
    const lines = [...table.rows].map(row => [...row.cells].map(formatCell).join(",") + "\r\n");
    // Without the byte-order mark, Excel misreads non-ASCII characters.
    downloadFile(`${fileStem}.csv`, new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  }

  async function downloadImage(image, fileStem) {
    if (isSvg(image)) {
      const markup = decodeURIComponent(image.src.slice(image.src.indexOf(",") + 1));
      return downloadFile(`${fileStem}.svg`, new Blob([markup], { type: "image/svg+xml" }));
    }
    const bitmap = await createImageBitmap(image);
    const canvas = new OffscreenCanvas(bitmap.width, bitmap.height);
    canvas.getContext("2d").drawImage(bitmap, 0, 0);
    downloadFile(`${fileStem}.png`, await canvas.convertToBlob());
  }

  for (const figure of document.querySelectorAll("figure.image, figure.table")) {
    const caption = figure.querySelector("figcaption");
    const table = figure.querySelector("table");
    const image = figure.querySelector("img");
    const fileStem = getText(caption.querySelector("b")).replace(".", "").replace(" ", "-");
    const format = table ? "CSV" : isSvg(image) ? "SVG" : "PNG";
    const button = Object.assign(document.createElement("button"), { className: "save", textContent: `Save as ${format}` });
    button.addEventListener("click", () => (table ? downloadTable(table, fileStem) : downloadImage(image, fileStem)));
    caption.append(button);
  }

  for (const cell of document.querySelectorAll("th, td")) {
    if (/\S{20}/.test(cell.textContent)) cell.classList.add("long-word");
  }

  // An overflowing table first gets a smaller font and breaks its long words. If it still overflows, any word may break.
  function fitTables() {
    const fallbackClasses = ["compact", "break-words"];
    const tables = [...document.querySelectorAll("table")];
    for (const table of tables) table.classList.remove(...fallbackClasses);
    for (const className of fallbackClasses) {
      const overflowingTables = tables.filter(table => table.offsetWidth > table.parentElement.clientWidth + 1);
      for (const table of overflowingTables) table.classList.add(className);
    }
  }
  fitTables();
  addEventListener("resize", fitTables);
  addEventListener("toggle", fitTables, { capture: true });
  matchMedia("print").addEventListener("change", fitTables);

  let sectionsOpenedForPrint = [];
  addEventListener("beforeprint", () => {
    sectionsOpenedForPrint = [...document.querySelectorAll("details:not([open])")];
    for (const section of sectionsOpenedForPrint) section.open = true;
    fitTables();
  });
  addEventListener("afterprint", () => {
    for (const section of sectionsOpenedForPrint) section.open = false;
  });
})();
