package main

import (
	"strings"
	"testing"
)

func TestCrowdRowsAreMeasured(t *testing.T) {
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	report, log, err := compare(t, options{repeat: 1, quick: true, patterns: []string{"^crowd/(miss/full/entries|send/rewritten/mappings)"}})
	check(t, err)
	if !strings.Contains(report, "10 entries") || !strings.Contains(report, "10 mappings") || !strings.Contains(report, "not measured: 0") {
		t.Errorf("report: %s\nlog: %s", report, log)
	}
}
