version: "2"
run:
  # As for the tests: in CI it shares two cores with them, and starts with nothing cached.
  timeout: 40m
linters:
  default: standard
  enable: [bodyclose, copyloopvar, errorlint, exhaustive, misspell, nilnesserr, nolintlint, unconvert, unparam, usestdlibvars, wastedassign]
  # make lint runs go vet itself.
  disable: [govet]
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
