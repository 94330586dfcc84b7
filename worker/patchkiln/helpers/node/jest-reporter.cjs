// A Jest reporter that writes JUnit XML to $PATCHKILN_REPORT, so that a project need not depend on one.
// It uses the names that gate/formats/junit.py knows from jest-junit.
const fs = require("fs")
const path = require("path")

const NOT_LOADED = "Test suite failed to run"
const HOOK = "Test execution failure: could be caused by test hooks like 'afterAll'."

function escape(text) {
  return String(text)
    .replace(/\x1b\[[\d;]*m/g, "")
    .replace(/[^\t\n\r\x20-\ud7ff\ue000-\ufffd\u{10000}-\u{10ffff}]/gu, "\ufffd")
    .replace(/[&<>"]/g, character => `&#${character.charCodeAt(0)};`)
}

function testcase(file, group, name, body) {
  return `<testcase file="${escape(file)}" classname="${escape(group)}" name="${escape(name)}">${body}</testcase>\n`
}

function outcome({ status, failureMessages }) {
  if (status === "passed") return ""
  if (status !== "failed") return "<skipped/>"
  return (failureMessages.length ? failureMessages : [""]).map(text => `<failure>${escape(text)}</failure>`).join("")
}

function testsuite({ testFilePath, testResults, testExecError, failureMessage }) {
  const file = path.relative(process.cwd(), testFilePath)
  const cases = testResults.map(test => testcase(file, test.ancestorTitles.join(" > "), test.title, outcome(test)))
  if (testExecError && cases.length) {
    cases.push(testcase(file, "", HOOK, `<failure>${escape(testExecError.stack || testExecError.message)}</failure>`))
  } else if (testExecError) {
    cases.push(testcase(file, NOT_LOADED, file, `<error>${escape(failureMessage || testExecError.message)}</error>`))
  }
  return `<testsuite>\n${cases.join("")}</testsuite>\n`
}

module.exports = class {
  onRunComplete(_contexts, { testResults }) {
    const suites = testResults.map(testsuite).join("")
    fs.writeFileSync(process.env.PATCHKILN_REPORT, `<testsuites name="jest tests">\n${suites}</testsuites>\n`)
  }
}
