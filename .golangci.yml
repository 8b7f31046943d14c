version: "2"
run:
  timeout: 15m
linters:
  default: standard
  enable: [bodyclose, copyloopvar, errorlint, exhaustive, misspell, nilnesserr, nolintlint, unconvert, unparam, usestdlibvars, wastedassign]
  settings:
    exhaustive:
      default-signifies-exhaustive: true
    staticcheck:
      # ST1005 takes a message that starts with a Kubernetes kind, such as Service, for capitalised.
      checks: [all, -ST1005, -ST1020]
  exclusions:
    presets: [std-error-handling]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
