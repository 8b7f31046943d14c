package blocker

import "errors"

func writesAreUndone(f *Facts) *finding {
	if f.Fight == nil {
		return nil
	}
	return found("%v, so the controller backs off", f.Fight).withRemedy("have the operator or tool that owns the object leave what wakeproxy writes alone")
}

func wakeIsUnfinished(f *Facts) *finding {
	if f.Unrestored == nil {
		return nil
	}
	result := found("%v", f.Unrestored)
	if errors.Unwrap(f.Unrestored) != nil {
		result.remedy = "remove that cause, or scale it up yourself"
	}
	return result
}

func requestHasFailed(f *Facts) *finding {
	if f.Failure == nil {
		return nil
	}
	return found("%v", f.Failure).withRemedy("check the controller's role, the SleepGroup definition and the cluster's admission rules")
}
