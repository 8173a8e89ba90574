# mgcv's discrete REML fit of B16, on bvjax's own basis. Arguments: a CSV file, and one to write.
# It prints the seconds of the better of 1 and 2 threads.
suppressMessages(library(mgcv))
paths <- commandArgs(trailingOnly = TRUE)
book <- transform(read.csv(paths[1]), postcode = factor(postcode))
knots <- lapply(book[c("ageph", "bm", "power", "agec")], function(x) min(x) + diff(range(x)) * (-3:20) / 17)
terms <- c(sprintf("s(%s, bs = 'ps', k = 20)", names(knots)), "s(postcode, bs = 're')", "offset(log(expo))")
seconds <- sapply(c(1, 2, 1, 2), function(threads) system.time(
  fit <<- suppressWarnings(bam(reformulate(terms, "nclaims"), poisson, book, knots = knots, discrete = TRUE, nthreads = threads))
)[["elapsed"]])
write(fitted(fit) / book$expo, paths[2], ncolumns = 1)
cat(min(seconds))
