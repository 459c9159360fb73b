# FOCEi with standard errors on ./study.csv, for events.py. A fit to four subjects compiles the model.
suppressMessages(library(nlmixr2est))
rxode2::setRxThreads(parallel::detectCores())
study <- read.csv("study.csv")

oral <- function() {
  ini({
    t_ka <- log(1)
    t_cl <- log(3)
    t_v <- log(30)
    e_ka ~ 0.09
    e_cl ~ 0.09
    e_v ~ 0.09
    error <- 0.3
  })
  model({
    ka <- exp(t_ka + e_ka)
    v <- exp(t_v + e_v)
    ke <- exp(t_cl + e_cl) / v
    d / dt(depot) <- -ka * depot
    d / dt(central) <- ka * depot - ke * central
    cp <- central / v
    cp ~ prop(error)
  })
}
focei <- function(rows) {
  suppressMessages(nlmixr2(oral, rows, "focei", foceiControl(print = 0, calcTables = FALSE)))
}
invisible(focei(subset(study, ID <= 4)))
time <- system.time(fit <- focei(study))
cat("\n", jsonlite::toJSON(auto_unbox = TRUE, digits = NA, list(
  seconds = time[["elapsed"]], cpu = time[["user.self"]] + time[["sys.self"]],
  estimate = unname(fixef(fit)[1:3]), se = head(fit$parFixedDf$SE, 3)
)), "\n")
