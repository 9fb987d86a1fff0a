// Polls the server, and changes only the nodes that differ, so that open sections and scroll positions are kept.
"use strict";

const POLL_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 10000;
const READER_ATTRIBUTES = new Set(["open", "aria-sort"]);

let reportVersion = "";
let openTime = "";
let contactTime = new Date();

/** Returns a string that is equal for an old node and its new version. Nodes with equal keys match in order. */
function getNodeKey(node) {
  return `${node.nodeName} ${node.id ?? ""} ${node.dataset?.key ?? ""}`;
}

function updateAttributes(element, newElement) {
  for (const name of new Set([...element.getAttributeNames(), ...newElement.getAttributeNames()])) {
    const value = newElement.getAttribute(name);
    if (READER_ATTRIBUTES.has(name) || value === element.getAttribute(name)) continue;
    if (value === null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}

/** Makes the children of `parent` equal to those of `newParent`, except for nodes that page.js has added. */
function updateChildren(parent, newParent) {
  const oldNodes = [...parent.childNodes].filter((node) => !node.hasAttribute?.("data-client"));
  const unmatchedNodes = Map.groupBy(oldNodes, getNodeKey);
  const nodes = [...newParent.childNodes].map((newNode) => {
    const node = unmatchedNodes.get(getNodeKey(newNode))?.shift();
    if (!node) return newNode;
    if (node.nodeType === Node.ELEMENT_NODE) {
      updateAttributes(node, newNode);
      updateChildren(node, newNode);
    } else if (node.nodeValue !== newNode.nodeValue) {
      node.nodeValue = newNode.nodeValue;
    }
    return node;
  });
  for (const node of [...unmatchedNodes.values()].flat()) node.remove();

  // Moving an element resets its scroll position, so only those that are new or out of order are moved.
  const insertAfter = (node, previous) => parent.insertBefore(node, previous ? previous.nextSibling : parent.firstChild);
  const elements = nodes.filter((node) => node.nodeType === Node.ELEMENT_NODE);
  elements.forEach((element, index) => {
    const previous = elements[index - 1];
    const isInOrder = !previous || previous.compareDocumentPosition(element) & Node.DOCUMENT_POSITION_FOLLOWING;
    if (element.parentNode !== parent || !isInOrder) insertAfter(element, previous);
  });
  nodes.forEach((node, index) => {
    const previous = nodes[index - 1] ?? null;
    const isInPlace = node.parentNode === parent && node.previousSibling === previous;
    if (node.nodeType !== Node.ELEMENT_NODE && !isInPlace) insertAfter(node, previous);
  });
}

function updateElement(element, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  updateChildren(element, template.content);
}

function getNodeLength(node) {
  return node.length ?? node.childNodes.length;
}

/** Calls `update`, and restores the selection and the focus, which a changed or moved node loses. */
function preserveSelectionAndFocus(update) {
  const selection = getSelection();
  const focusedElement = document.activeElement;
  const readEnds = () => [selection.anchorNode, selection.anchorOffset, selection.focusNode, selection.focusOffset];
  const oldEnds = selection.type === "Range" ? readEnds() : null;
  const [anchorNode, anchorOffset, focusNode, focusOffset] = oldEnds ?? [];
  const oldLengths = oldEnds && [anchorNode, focusNode].map(getNodeLength);
  update();
  if (focusedElement !== document.activeElement) focusedElement?.focus({ preventScroll: true });
  if (!oldEnds || !anchorNode.isConnected || !focusNode.isConnected) return;
  if (readEnds().every((value, index) => value === oldEnds[index])) return;
  const adjustOffset = (node, offset, oldLength) =>
    offset === oldLength ? getNodeLength(node) : Math.min(offset, getNodeLength(node));
  selection.setBaseAndExtent(
    anchorNode,
    adjustOffset(anchorNode, anchorOffset, oldLengths[0]),
    focusNode,
    adjustOffset(focusNode, focusOffset, oldLengths[1]),
  );
}

/** Puts the run in the page's address, so that neither an update nor a reload shows another one. */
function pinRun(runId) {
  const url = new URL(location.href);
  if (url.searchParams.get("run") !== runId) {
    url.searchParams.set("run", runId);
    history.replaceState(null, "", url);
  }
}

function applyUpdate(update) {
  openTime ||= update.time;
  if (update.run_id !== null) pinRun(update.run_id);
  document.title = update.title;
  preserveSelectionAndFocus(() => {
    updateElement(document.getElementById("live-health"), update.banner);
    updateElement(document.getElementById("live-overview"), update.overview);
    if (update.report !== null) {
      updateElement(document.querySelector("main"), update.report);
      document.dispatchEvent(new Event("report-updated"));
    }
  });
  reportVersion = update.report_version;
}

function showConnection(isOnline) {
  if (isOnline) contactTime = new Date();
  else document.title = "Disconnected: bidreplay";
  document.body.classList.toggle("is-offline", !isOnline);
  document.getElementById("offline").hidden = isOnline;
  document.querySelector("#offline time").textContent = contactTime.toLocaleString();
}

async function fetchUpdate() {
  const runId = new URLSearchParams(location.search).get("run") || document.getElementById("live-banner").dataset.run;
  const query = new URLSearchParams({ run: runId, report: reportVersion, opened: openTime });
  const response = await fetch(`update?${query}`, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  return response.ok ? response.json() : null;
}

async function pollServer() {
  try {
    const update = await fetchUpdate().catch(() => null);
    showConnection(update !== null);
    if (update !== null) applyUpdate(update);
  } finally {
    setTimeout(pollServer, POLL_INTERVAL_MS);
  }
}

const currentRun = document.querySelector("#run-list [aria-current]");
if (currentRun) {
  const runList = currentRun.closest("ul");
  runList.scrollLeft = currentRun.getBoundingClientRect().right - runList.getBoundingClientRect().right;
}
pollServer();
