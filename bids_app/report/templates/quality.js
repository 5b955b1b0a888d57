// The review page's scan list and image viewer. `render_qc_review_page` supplies the JSON in #data.
(() => {
  const getElement = id => document.getElementById(id);
  const createElement = (tag, properties, ...children) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  };
  const { scans, overrideRows, metricLabels, captions, qcHints } = JSON.parse(getElement("data").textContent);
  [...getElement("scans").children].forEach((row, index) => { scans[index].row = row; });
  const store = new DecisionStore(scans, overrideRows);
  const detailsPanel = createElement("div", { className: "details" });
  let selectedScan;
  let selectedImageTitle;

  function renderDecision(scan) {
    scan.row.querySelector(".decision")?.remove();
    if (!store.isPending(scan)) return;
    const { qc, comment } = store.getDecision(scan);
    const label = { ok: "pass", excluded: "fail" }[qc] ?? "undecided";
    const text = `Your decision: ${label}` + (comment ? `. “${comment}”` : "");
    scan.row.querySelector("b").after(createElement("span", { className: "decision" }, text));
  }

  function renderControls() {
    const { qc, comment } = store.getDecision(selectedScan);
    getElement("pass").ariaPressed = qc === "ok";
    getElement("fail").ariaPressed = qc === "excluded";
    getElement("pass").disabled = !selectedScan.canPass;
    if (normaliseCell(getElement("comment").value) !== comment) getElement("comment").value = comment;
    const decidedCount = scans.filter(scan => store.getDecision(scan).qc).length;
    const pendingCount = scans.filter(scan => store.isPending(scan)).length;
    getElement("progress").textContent = `${decidedCount} of ${scans.length} scans have a decision.`
      + (pendingCount ? ` ${pendingCount} ${pendingCount > 1 ? "changes wait" : "change waits"} for a group run.` : "")
      + (store.isPersistent ? "" : " This browser will not keep your work, so save it before you leave.");
  }

  // Shows the selected scan's image with `requestedTitle`, or its first image if it has no such image.
  function renderImage(requestedTitle = selectedImageTitle) {
    const { images } = selectedScan;
    const [title, captionIndex, overlayUrl, baseUrl] = images.find(image => image[0] === requestedTitle) ?? images[0] ?? [];
    selectedImageTitle = title ?? selectedImageTitle;
    const onerror = () => {
      getElement("caption").textContent = "The picture is missing. This page must stay in its output folder.";
    };
    getElement("image").replaceChildren(...[overlayUrl, baseUrl].filter(Boolean).map(
      (src, index) => createElement("img", { src, alt: title, className: index ? "base" : "", onerror })));
    getElement("caption").textContent = captions[captionIndex] ?? "This scan has no picture.";
    document.querySelector("input.overlays").disabled = !baseUrl;
    getElement("tabs").replaceChildren(...images.map(([tabTitle]) =>
      createElement("button", { ariaPressed: tabTitle === title, onclick: () => renderImage(tabTitle) }, tabTitle)));
  }

  function renderDetails() {
    const createRow = (cellTag, label, ...values) => createElement(
      "tr", {}, createElement(cellTag, {}, label), ...values.map(text => createElement(cellTag, { className: "n" }, text)));
    const header = createElement("thead", {}, createRow("th", "Figure", "This scan", "Median", "Limit"));
    const rows = selectedScan.metricRows.map(([metric, ...values]) => createRow("td", metricLabels[metric], ...values));
    const tableNote = `The median is of the study's scans of this protocol. ${qcHints[selectedScan.ids.modality]}`.trim();
    const tableElements = rows.length ? [createElement("table", {}, header, ...rows), createElement("div", {}, tableNote)] : [];
    detailsPanel.replaceChildren(...tableElements, ...selectedScan.notes.map(note => createElement("div", {}, note)));
    selectedScan.row.append(detailsPanel);
  }

  function selectScan(scan, shouldScroll = true) {
    selectedScan?.row.removeAttribute("aria-current");
    selectedScan = scan;
    scan.row.ariaCurrent = true;
    getElement("scan-title").textContent = scan.row.querySelector("b").textContent;
    renderDetails();
    renderImage();
    renderControls();
    if (!shouldScroll) return;
    scan.row.scrollIntoView({ block: "start" });
    history.replaceState(null, "", `#${scan.row.id}`);
  }

  // Selects the next visible scan if `direction` is 1, or the previous one if it is -1.
  function selectAdjacentScan(direction) {
    const index = scans.indexOf(selectedScan);
    const candidates = direction > 0 ? scans.slice(index + 1) : scans.slice(0, index).reverse();
    const adjacentScan = candidates.find(scan => !scan.row.hidden);
    if (adjacentScan) selectScan(adjacentScan);
  }

  function cycleImage(direction) {
    const titles = selectedScan.images.map(([title]) => title);
    renderImage(titles.at((titles.indexOf(selectedImageTitle) + direction) % titles.length));
  }

  function updateDecision(fields) {
    store.setDecision(selectedScan, { ...store.getDecision(selectedScan), ...fields });
    renderDecision(selectedScan);
    renderControls();
  }

  function setStatusAndAdvance(qc) {
    if (qc === "ok" && !selectedScan.canPass) return;
    updateDecision({ qc });
    selectAdjacentScan(1);
  }

  const buttonActions = {
    pass: () => setStatusAndAdvance("ok"),
    fail: () => setStatusAndAdvance("excluded"),
    clear: () => updateDecision({ qc: selectedScan.inherited.qc }),
    save: () => downloadFile("qc-overrides.tsv", new Blob([store.toTsv()], { type: "text/tab-separated-values" })),
  };
  const keyActions = {
    p: buttonActions.pass,
    f: buttonActions.fail,
    u: buttonActions.clear,
    s: buttonActions.save,
    j: () => selectAdjacentScan(1),
    k: () => selectAdjacentScan(-1),
    arrowdown: () => selectAdjacentScan(1),
    arrowup: () => selectAdjacentScan(-1),
    arrowright: () => cycleImage(1),
    arrowleft: () => cycleImage(-1),
    c: () => getElement("comment").focus(),
    z: () => selectedScan.images.length && openZoomDialog(getElement("image")),
  };
  for (const [id, action] of Object.entries(buttonActions)) getElement(id).addEventListener("click", action);
  addEventListener("keydown", event => {
    const key = getShortcutKey(event);
    const zoomDialog = document.querySelector("dialog.zoom[open]");
    if (zoomDialog) {
      if (key === "z") zoomDialog.close();
    } else if (Object.hasOwn(keyActions, key)) {
      event.preventDefault();
      // Key repeat must not pass or fail scans that the reviewer has not seen, or download the file repeatedly.
      if (!(event.repeat && "pfs".includes(key))) keyActions[key]();
    } else if (event.target === getElement("comment") && ["Enter", "Escape"].includes(event.key) && !event.isComposing) {
      event.target.blur();
    }
  });
  getElement("comment").addEventListener("input", event => updateDecision({ comment: normaliseCell(event.target.value) }));
  getElement("scans").addEventListener("click", event => {
    const scan = scans.find(({ row }) => row.contains(event.target));
    if (scan && scan !== selectedScan && !event.target.closest("a")) selectScan(scan);
  });
  getElement("filter").addEventListener("change", ({ target }) => {
    for (const scan of scans) {
      const matchingFilters = ["all", scan.ids.modality, store.getDecision(scan).qc ? "decided" : "undecided"];
      scan.row.hidden = !matchingFilters.includes(target.value);
    }
    target.blur();
    selectScan(scans.find(scan => !scan.row.hidden) ?? selectedScan);
  });
  addEventListener("storage", () => {  // another tab changed a decision
    store.loadDecisions();
    scans.forEach(renderDecision);
    renderControls();
  });

  function selectScanFromHash() {
    const linkedScan = scans.find(scan => `#${scan.row.id}` === decodeURIComponent(location.hash));
    selectScan(linkedScan ?? scans[0], Boolean(linkedScan));
  }
  addEventListener("hashchange", selectScanFromHash);
  scans.forEach(renderDecision);
  selectScanFromHash();
})();
