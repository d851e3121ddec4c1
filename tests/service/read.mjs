// node read.mjs ZARRITA_FOLDER URL...   prints each array's values as a line of JSON
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [folder, ...urls] = process.argv.slice(2);
const { exports } = JSON.parse(readFileSync(`${folder}/package.json`));
const entry = exports["."].import ?? exports["."].default;
const zarr = await import(pathToFileURL(`${folder}/${entry}`));
for (const url of urls) {
  const { data } = await zarr.get(await zarr.open.v3(new zarr.FetchStore(url), { kind: "array" }));
  console.log(JSON.stringify([...data]));
}
