// The one-compartment oral model of fit_marginal.py, in closed form.
#include <TMB.hpp>

template <class Type>
Type objective_function<Type>::operator()() {
  DATA_IVECTOR(subject);
  DATA_VECTOR(time);
  DATA_VECTOR(dose);
  DATA_VECTOR(y);
  PARAMETER_VECTOR(theta);
  PARAMETER_MATRIX(u);
  Type log_density = 0;
  for (int i = 0; i < u.rows(); i++)
    for (int j = 0; j < 3; j++) log_density += dnorm(u(i, j), Type(0), exp(theta(3 + j)), true);
  for (int k = 0; k < y.size(); k++) {
    int i = subject(k);
    Type ka = exp(theta(0) + u(i, 0)), volume = exp(theta(2) + u(i, 2));
    Type ke = exp(theta(1) + u(i, 1)) / volume;
    Type mean = dose(k) * ka / (volume * (ka - ke)) * (exp(-ke * time(k)) - exp(-ka * time(k)));
    log_density += dnorm(y(k), mean, exp(theta(6)), true);
  }
  return -log_density;
}
