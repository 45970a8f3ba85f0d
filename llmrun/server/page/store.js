// Keeps conversations in the browser's IndexedDB, which has room for their images, and tells other tabs of changes.

const DATABASE = "llmrun";
const VERSION = 1;
const STORE = "conversations";

const otherTabs = new BroadcastChannel(DATABASE);
let database = null;

/** Returns all stored conversations. `onChange` later gets the id of each that another tab writes, and its content. */
export async function openStore(onChange) {
  const request = indexedDB.open(DATABASE, VERSION);
  request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "id" });
  database = await resultOf(request);
  database.onversionchange = () => database.close(); // or a later page could not upgrade it
  otherTabs.onmessage = ({ data }) => onChange(data.id, data.conversation);
  return resultOf(database.transaction(STORE).objectStore(STORE).getAll());
}

/** Stores a conversation, or without one deletes that id's. It starts at once, and so outlasts the page. */
export async function write(id, conversation) {
  otherTabs.postMessage({ id, conversation });
  const transaction = database.transaction(STORE, "readwrite");
  if (conversation) transaction.objectStore(STORE).put(conversation);
  else transaction.objectStore(STORE).delete(id);
  transaction.commit();
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
