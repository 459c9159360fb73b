# FOCEi with standard errors on ./data.csv, for fit_marginal.py. The first fit compiles the model.
suppressMessages(library(nlmixr2est))
rxode2::setRxThreads(parallel::detectCores())
d <- read.csv("data.csv")
first <- d[!duplicated(d$subject), ]
events <- rbind(
  data.frame(ID = first$subject + 1, TIME = 0, AMT = first$dose, EVID = 1, DV = NA),
  data.frame(ID = d$subject + 1, TIME = d$time, AMT = 0, EVID = 0, DV = d$y)
)
events <- events[order(events$ID, events$TIME, -events$EVID), ]

population <- function() {
  ini({
    log_ka <- 0
    log_cl <- -3
    log_v <- -1
    eta_ka ~ 0.135
    eta_cl ~ 0.135
    eta_v ~ 0.135
    sigma_add <- 1
  })
  model({
    ka <- exp(log_ka + eta_ka)
    cl <- exp(log_cl + eta_cl)
    v <- exp(log_v + eta_v)
    d / dt(gut) <- -ka * gut
    d / dt(body) <- ka * gut - cl / v * body
    conc <- body / v
    conc ~ add(sigma_add)
  })
}
# Of nlminb, lbfgsb3c and bobyqa, the last is the quickest here.
control <- foceiControl(print = 0, calcTables = FALSE, outerOpt = "bobyqa")
run <- function(rows) suppressMessages(nlmixr2(population, rows, "focei", control))
invisible(run(events[events$ID <= 4, ]))
seconds <- system.time(fit <- run(events))[["elapsed"]]
result <- list(seconds = seconds, estimate = unname(fit$theta[1:3]), se = fit$parFixedDf$SE[1:3])
cat("\n", jsonlite::toJSON(result, auto_unbox = TRUE, digits = NA), "\n")
