"""The ways in which a trial can end. The first four tell a search something, and appear in the record."""

FITS = "fits"
MEMORY = "memory"  # it ran out
INDEX = "index"  # a kernel was given more elements than it can index
MODEL = "model"  # the job's own code raised an error

# With these, nothing was measured.
USAGE = "usage"  # the user asked for something that cannot be done
CRASH = "crash"
TIMEOUT = "timeout"
DISTURBED = "disturbed"  # another process came onto the real card
OUR_FAULT = "our fault"  # a bug in oomdoc
UNUSABLE = "unusable"  # from a survey: torch cannot use the card

# A plain trial saw its memory grow. Only a watched one can tell who holds it, so the runner asks again.
GROWS = "grows"
# A first trial saw that the job is a process which its command starts. The search begins again, with that process.
ELSEWHERE = "elsewhere"
# A trial changes code that its worker has run already, for all trials to share. The runner asks another worker.
AFRESH = "afresh"
