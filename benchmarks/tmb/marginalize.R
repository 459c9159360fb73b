# Time TMB's value and gradient at a sequence of points: Rscript marginalize.R FOLDER [JOB]
# FOLDER holds marginalize.cpp, which is compiled there unless it has been. JOB is a JSON file.
suppressMessages(library(TMB))
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])
if (!file.exists(paste0("marginalize", .Platform$dynlib.ext))) {
  compile("marginalize.cpp", flags = "-O3 -march=native -g0", framework = "TMBad", safebounds = FALSE)
}
if (length(arguments) < 2) quit()
dyn.load(dynlib("marginalize"))
job <- jsonlite::fromJSON(arguments[2])
points <- job$points

now <- function() as.numeric(Sys.time())
start <- now()
parameters <- list(theta = points[1, ], u = numeric(job$latents))
f <- MakeADFun(job$data, parameters, random = "u", DLL = "marginalize", silent = TRUE)
value <- -f$fn(points[1, ])
gradient <- -f$gr(points[1, ])
setup <- now() - start

# As in any fit, TMB starts each search from the mode at its best point so far.
sweep <- function() {
  start <- now()
  for (i in 2:nrow(points)) {
    f$fn(points[i, ])
    f$gr(points[i, ])
  }
  (now() - start) / (nrow(points) - 1)
}
seconds <- min(replicate(job$repeats, sweep()))
result <- list(value = as.numeric(value), gradient = as.numeric(gradient), setup = setup, seconds = seconds)
cat(jsonlite::toJSON(result, auto_unbox = TRUE, digits = NA), "\n")
