// Storage of a reviewer's decisions, and their export as a file for --qc-overrides.

// Normalises Unicode and whitespace in `text` as parkscan does when it reads a table.
function normaliseCell(text) {
  return text.normalize("NFKC").replace(/[\s\x1c-\x1e\x85]+/g, " ").trim();
}

// Holds a decision, { qc, comment }, for each scan. Those that differ from the run's persist in localStorage.
// The storage keys, the stored objects and the exported columns are stored formats.
class DecisionStore {
  static #ID_COLUMNS = ["participant_id", "session_id", "modality"];
  #pendingDecisions = new Map();
  isPersistent = true;  // false once localStorage has failed

  // `overrideRows` holds the rows of the QC overrides that the run applied.
  constructor(scans, overrideRows) {
    Object.assign(this, { scans, overrideRows });
    this.loadDecisions();
  }

  // All file: URLs share one localStorage, so the key identifies the page, the scan and the scan's input files.
  #getStorageKey(scan) {
    const ids = DecisionStore.#ID_COLUMNS.map(column => scan.ids[column]);
    return JSON.stringify(["parkscan", location.pathname, ...ids, scan.inputDigest]);
  }

  loadDecisions() {
    try {
      for (const scan of this.scans) {
        const storedJson = localStorage.getItem(this.#getStorageKey(scan));
        if (storedJson) this.setDecision(scan, JSON.parse(storedJson));
        else this.#pendingDecisions.delete(scan);
      }
    } catch {
      this.isPersistent = false;
    }
  }

  getDecision(scan) {
    return this.#pendingDecisions.get(scan) ?? scan.applied;
  }

  isPending(scan) {
    return this.#pendingDecisions.has(scan);
  }

  setDecision(scan, { qc, comment }) {
    const isApplied = qc === scan.applied.qc && comment === scan.applied.comment;
    if (isApplied) this.#pendingDecisions.delete(scan);
    else this.#pendingDecisions.set(scan, { qc, comment });
    try {
      if (isApplied) localStorage.removeItem(this.#getStorageKey(scan));
      else localStorage.setItem(this.#getStorageKey(scan), JSON.stringify({ qc, comment }));
    } catch {
      this.isPersistent = false;
    }
  }

  // Later rows take precedence, so `overrideRows` come first, without any that is specific to a pending scan.
  #buildRows() {
    const getRowKey = row => JSON.stringify(DecisionStore.#ID_COLUMNS.map(column => row[column]));
    const pendingScans = this.scans.filter(scan => this.isPending(scan));
    const pendingKeys = new Set(pendingScans.map(scan => getRowKey(scan.ids)));
    const overrideKeys = new Set(this.overrideRows.map(getRowKey));
    const newRows = pendingScans.flatMap(scan => {
      const { qc, comment } = this.getDecision(scan);
      const isInherited = qc === scan.inherited.qc && comment === scan.inherited.comment;
      // The output directory keeps a row until one for the same scan replaces it. So withdrawing a stored decision
      // takes a row with "flagged", which sets no status.
      if (isInherited && !overrideKeys.has(getRowKey(scan.ids))) return [];
      return [{ ...scan.ids, qc: (!isInherited && qc) || "flagged", reason: comment }];
    });
    return [...this.overrideRows.filter(row => !pendingKeys.has(getRowKey(row))), ...newRows];
  }

  toTsv() {
    const rows = this.#buildRows();
    const columns = [...new Set([...DecisionStore.#ID_COLUMNS, "qc", "reason", ...rows.flatMap(Object.keys)])];
    const formatCell = text => {
      const escapedText = escapeFormula(normaliseCell(text ?? "")) || "n/a";
      return escapedText.includes('"') ? `"${escapedText.replaceAll('"', '""')}"` : escapedText;
    };
    const lines = [columns, ...rows.map(row => columns.map(column => row[column]))];
    return lines.map(cells => cells.map(formatCell).join("\t") + "\n").join("");
  }
}
