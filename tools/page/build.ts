// Builds tasks/report/page/template.html, which is committed so that npuflow needs no Node.js.
// With --check, fails if the committed file differs from the build.

import { globSync, readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const TEMPLATE = "../../tasks/report/page/template.html";

/** Returns the licence of each bundled package. Packages with the same text share one copy of it. */
function formatLicences(bundledFiles: string[]): string {
  const packages = new Set(
    bundledFiles.flatMap((path) => path.match(/^node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? []),
  );
  // A package's own build may contain its dependencies.
  for (const directory of [...packages]) {
    const { dependencies = {} } = JSON.parse(readFileSync(`${directory}/package.json`, "utf8"));
    for (const name of Object.keys(dependencies)) packages.add(`node_modules/${name}`);
  }
  const groups = Map.groupBy([...packages].sort(), (directory) =>
    readFileSync(globSync(`${directory}/LICENSE*`)[0], "utf8").trim(),
  );
  const formatName = (directory: string) => directory.replace("node_modules/", "");
  return [...groups].map(([text, members]) => `${members.map(formatName).join(", ")}:\n${text}`).join("\n\n");
}

process.chdir(import.meta.dirname);
const { outputFiles, metafile } = await build({
  entryPoints: ["src/main.ts", "src/style.css"],
  outdir: "build",
  bundle: true,
  minify: true,
  write: false,
  metafile: true,
  legalComments: "none",
  target: ["chrome123", "firefox128", "safari17.5"],
});
const [script, style] = outputFiles.map((file) => file.text);
const bundledFiles = Object.entries(metafile.outputs["build/main.js"].inputs)
  .filter(([, input]) => input.bytesInOutput)
  .map(([path]) => path);
const template = `<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<!--content-->
<style>${style}</style>
</head>
<body>
<noscript>This report needs JavaScript. The title of the page gives the verdict.</noscript>
<script>${script}</script>
<!-- The script is generated from tools/page in npuflow's repository. It contains these libraries:

${formatLicences(bundledFiles)}
-->
</body>
</html>
`;

if (!process.argv.includes("--check")) {
  writeFileSync(TEMPLATE, template);
} else if (readFileSync(TEMPLATE, "utf8") !== template) {
  console.error("tasks/report/page/template.html is out of date. Run `make page`, and commit it.");
  process.exitCode = 1;
}
