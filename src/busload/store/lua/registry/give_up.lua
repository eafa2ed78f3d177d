-- Give up the versions that have been without a worker for too long, as a renewal does.
-- In:  [anything], one for each caller.
-- Out: the same.

give_up_overdue(attend())
return args
