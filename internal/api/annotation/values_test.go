package annotation

import (
	"archive/zip"
	"fmt"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

func TestAValueAsTypedReadsAsACleanOne(t *testing.T) {
	const office, once = "Mon-Fri 08:00-19:00 Europe/Berlin", "2027-03-01T08:00:00Z/2027-03-02T18:00:00Z"
	for _, c := range []struct {
		key, clean string
		typed      []string
	}{
		{IdleAfter, "168h", []string{"7d", "7 days", "7D", "1w", "1 week", "1wk", "6d24h", "604800 secs", "604800000 milliseconds", "604800000 milli", "604800000ms"}},
		{IdleAfter, "90m", []string{"1.5h", "1.5 hours", "1h 30m", "1H30M", "1 hour 30 minutes", "1 hour, 30 mins", "1 hr and 30 min", "90\u00a0min", `"90m"`, "“90m”", "\ufeff90m\r\n"}},
		{IdleAfter, Never, []string{"Never", "NEVER", "'never'"}},
		{HoldTimeout, "30s", []string{"30 s", "30 seconds", "30sec"}},
		{Unidle, "true", []string{"True", "TRUE", "yes", "Y", "on", "1", "enabled", `"true"`}},
		{Placeholder, "false", []string{"False", "no", "N", "Off", "0", "disabled"}},
		{Together, "true", []string{"Yes"}},
		{Hold, "relay", []string{"Relay"}},
		{Release, "probe", []string{"PROBE"}},
		{IgnorePorts, "none", []string{"None"}},
		{IgnorePorts, "admin,9090", []string{"Admin 9090", "admin; 9090", "[admin, 9090]", `["admin","9090"]`, "- admin\n- 9090\n"}},
		{IgnoreSources, "10.0.0.0/8,namespace/a,service/b/c", []string{"10.0.0.0/8\r\nns/a\r\nsvc/b/c", "10.0.0.0/8 Namespace/a Service/b/c"}},
		{ProbePaths, "/healthz,/Ping;v=1", []string{"/healthz; /Ping;v=1", "/healthz\n/Ping;v=1"}},
		{ProbeAgents, "Uptime Kuma,Bot (a; b)", []string{"Uptime Kuma\nBot (a; b)", `["Uptime Kuma", "Bot (a; b)"]`, "- Uptime Kuma\n- Bot (a; b)"}},
		{Awake, office, []string{
			"Monday-Friday 08:00-19:00 Europe/Berlin", "mon - fri 8:00 - 19:00 europe/berlin", "MON-FRI 08:00-19:00 EUROPE/BERLIN", "Mon–Fri 08:00–19:00 Europe/Berlin",
			"Monday to Friday, 8am to 7pm Europe/Berlin", "weekdays 8-19 Europe/Berlin", "Mo-Fr: 8.00-19.00 Europe/Berlin", "Mon,Tues,Wed,Thurs,Fri 08:00-19:00 Europe/Berlin",
			"Mon-Wed, Thu and Fri 8:00 AM - 7:00 PM Europe/Berlin", "Mon-Fri 08:00-19:00\nEurope/Berlin",
		}},
		{Awake, "Sat-Sun 22:00-06:00 America/New_York", []string{"Sat,Sun 22-6 america/new_york", "Saturdays & Sundays 10pm-6am America/New_York", "weekends 22:00-06:00 America/New_York"}},
		{Awake, "Mon-Sun 12:00-24:00 UTC", []string{"daily 12pm-12am utc", "every day 12:00-00:00 Utc"}},
		{Awake, office + ",Sat-Sun 10:00-12:00 UTC", []string{
			office + ", Sat,Sun 10:00-12:00 UTC", office + "; Sat/Sun 10-12 UTC", office + "\r\nSat Sun 10:00-12:00 UTC\r\n", "- " + office + "\n- Sat-Sun 10:00-12:00 UTC",
			`["` + office + `", "Sat-Sun 10:00-12:00 UTC"]`,
		}},
		{Awake, once, []string{
			"2027-03-01T08:00:00Z - 2027-03-02T18:00:00Z", "2027-03-01T09:00:00+01:00-2027-03-02T13:00:00-05:00", "2027-03-01 08:00:00z to 2027-03-02t18:00:00.000Z",
		}},
	} {
		want := ParseWith(nil, Defaults{c.key: c.clean})
		if len(want.Errors) > 0 || reflect.DeepEqual(want, Default) {
			t.Errorf("%s=%q says nothing: %v", c.key, c.clean, want.Errors)
		}
		for _, typed := range c.typed {
			// The nodes read a default from the Service, where the controller has copied it.
			defaults := Defaults{c.key: typed}
			got := Parse(map[string]string{Inherited: defaults.Encode()})
			if describePolicy(got) != describePolicy(want) || defaults.Together() != want.Together {
				t.Errorf("%s=%q: %v\ngot  %s\nwant %s", c.key, typed, ParseWith(nil, defaults).Errors, describePolicy(got), describePolicy(want))
			}
		}
	}
}

// describePolicy names the time zones, whose addresses differ.
func describePolicy(p *Policy) (text string) {
	for _, rule := range p.Awake {
		if w, isWeekly := rule.(weekly); isWeekly {
			text += fmt.Sprintln(w.days, w.opens, w.closes, w.zone)
		} else {
			text += fmt.Sprintln(rule)
		}
	}
	rest := *p
	rest.Awake = nil
	return text + fmt.Sprintf("%+v", rest)
}

func TestAnAmbiguousValueIsShownARightOne(t *testing.T) {
	for _, c := range []struct{ key, value, want string }{
		{IdleAfter, "30", "want 30s for seconds, 30m for minutes or 30h for hours"},
		{IdleAfter, "2 months", "such as 90s, 10m, 2 hours or 7d"},
		{IdleAfter, "5s", "from 10s to 366d"},
		{Awake, "Mon-Fri 9-5 UTC", "may close at 17:00 or, on the next day, at 05:00"},
		{Awake, "Mon-Fri 9-5pm UTC", "has am or pm on only one of its times"},
		{Awake, "Sat 10:00-12:00 UTC, Mon-Fri 08:00-19:00", `"Mon-Fri 08:00-19:00" has no time zone; want windows such as Mon-Fri 08:00-19:00 Europe/Berlin`},
		{ProbeAgents, "Safari", "want a name such as UptimeRobot"},
	} {
		if got := fmt.Sprint(Parse(map[string]string{c.key: c.value}).Errors); !strings.Contains(got, c.want) {
			t.Errorf("%s=%q: got %s", c.key, c.value, got)
		}
	}
}

func TestEveryZoneCanBeTypedInLowerCase(t *testing.T) {
	root, err := exec.CommandContext(t.Context(), "go", "env", "GOROOT").Output()
	if err != nil {
		t.Fatal(err)
	}
	all, err := zip.OpenReader(filepath.Join(strings.TrimSpace(string(root)), "lib", "time", "zoneinfo.zip"))
	if err != nil {
		t.Fatal(err)
	}
	defer all.Close()
	for _, file := range all.File {
		if zone := zoneNamed(strings.ToLower(file.Name)); zone == nil || zone.String() != file.Name {
			t.Errorf("%s is not found", file.Name)
		}
	}
}
