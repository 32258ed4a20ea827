package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/inspect"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/internal/testenv"
)

const savedDiskFile = "7f1000000000-7f1000400000 rw-s 00000000 08:01 12 /data/shuffle.bin\n"

func inspectText(t *testing.T, text string, args ...string) *exec.Cmd {
	cmd := pinpool.Command(t, unconfined, append([]string{"inspect", "--maps", "-"}, args...)...)
	cmd.Stdin = strings.NewReader(text)
	return cmd
}

func TestSavedLinesThatAreNoBuffers(t *testing.T) {
	const healthy = `7f0000000000-7f0007ab2000 r--s 00000000 08:01 9 /opt/jdk-17/lib/modules
7f0010000000-7f0010008000 rw-s 00000000 08:01 10 /tmp/hsperfdata_app/4242
7f0020000000-7f0020200000 rw-s 00000000 00:2f 11 /mnt/huge/rtemap_0
`
	diagnose(t, inspectText(t, healthy, "--fail-on=note")).mentions(t, 0, "shared memory ? ? - /mnt/huge/rtemap_0")
	findings := diagnoseJSON[inspect.Report](t, inspectText(t, healthy+savedDiskFile)).Findings
	wantFinding(t, findings, "disk-file", report.Warning, "/data/shuffle.bin")
	if len(findings) != 1 || len(findings[0].Observed) != 1 {
		t.Errorf("got %+v", findings)
	}
}

func TestSavedLinesInALog(t *testing.T) {
	for _, file := range []string{"maps", "smaps"} {
		clean := string(must(os.ReadFile("/proc/self/" + file))(t))
		want := diagnose(t, inspectText(t, clean, "--all"))
		for _, prefix := range []string{"2026-03-01T10:15:10.1234567Z ", "[1,0]<stdout>:", "0: ", "(Worker pid=4242) "} {
			log := prefix + strings.ReplaceAll(strings.TrimSuffix(clean, "\n"), "\n", "\n"+prefix) + "\n"
			if got := diagnose(t, inspectText(t, log, "--all")); got != want || want.code == exitFailure {
				t.Errorf("%s after %q: got %+v", file, prefix, got)
			}
		}
	}
}

func TestSavedDumpsOfTwoRanks(t *testing.T) {
	const text = "rank 0:\n" + savedReadOnly + "rank 1:\n" + savedDiskFile
	diagnose(t, inspectText(t, text)).mentions(t, exitFindings, "1 of 2: rank 0:", "observed /dev/shm/ring", "2 of 2: rank 1:", "observed /data/shuffle.bin")
	diagnose(t, inspectText(t, text, "shuffle")).mentions(t, 0, "observed /data/shuffle.bin")
	diagnose(t, inspectText(t, text, "nowhere")).mentions(t, exitFailure, "no mapping has")
	d := diagnose(t, inspectText(t, text, "--json"))
	d.mentions(t, exitFindings, `"deleted":false,"dump":"rank 0:"`, `copy.","dump":"rank 1:"`)
	if strings.Count(d.stdout, "\n") != 1 || d.stderr != "" {
		t.Errorf("got %+v", d)
	}
}

func TestSavedOutputOfPmap(t *testing.T) {
	pmap, err := exec.LookPath("pmap")
	testenv.Need(t, "pmap", err)
	path := bufferFile(t, "/dev/shm")
	pid := startSubject(t, sender.Command(t, unconfined, path, "ro"))
	for _, flags := range []string{"-X", "-XX", "-Xp", "-Xq"} {
		out, err := exec.Command(pmap, flags, pid).Output()
		testenv.Need(t, "pmap", err) // not every pmap has these
		findings := diagnoseJSON[inspect.Report](t, inspectText(t, string(out))).Findings
		wantFinding(t, findings, "read-only", report.Warning, strings.TrimPrefix(path, "/dev/shm/")+" (1 MiB")
		if len(findings) != 1 || len(findings[0].Observed) != 1 || !strings.Contains(findings[0].Title, "shared memory") {
			t.Errorf("%s: got %+v", flags, findings)
		}
	}
}

func TestSavedRollupIsRefused(t *testing.T) {
	rollup := string(must(os.ReadFile("/proc/self/smaps_rollup"))(t))
	diagnose(t, inspectText(t, rollup)).mentions(t, exitFailure, "only totals", "/proc/PID/smaps")
}
