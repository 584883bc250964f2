"""The remedies for each kind of job, best first. `memprof.oom.advice` chooses among them."""
