// The models of benchmarks/marginalize_models.py. One file, so that it compiles once.
#include <TMB.hpp>

template <class Type>
Type objective_function<Type>::operator()() {
  DATA_STRING(model);
  DATA_VECTOR(y);
  PARAMETER_VECTOR(theta);
  PARAMETER_VECTOR(u);
  Type zero = 0, one = 1, log_density = 0;
  int n = y.size();

  if (model == "cbpp") {
    DATA_IVECTOR(herd);
    DATA_IVECTOR(period);
    DATA_VECTOR(size);
    log_density += dnorm(u, zero, exp(theta(4)), true).sum();
    for (int i = 0; i < n; i++) {
      Type logit = theta(0) + u(herd(i)) + (period(i) ? theta(period(i)) : zero);
      log_density += dbinom_robust(y(i), size(i), logit, true);
    }
  } else if (model == "volatility") {
    Type phi = tanh(theta(1)), sigma = exp(theta(2));
    log_density += dnorm(u(0), zero, sigma / sqrt(one - phi * phi), true);
    for (int t = 1; t < n; t++) log_density += dnorm(u(t), phi * u(t - 1), sigma, true);
    for (int t = 0; t < n; t++) log_density += dnorm(y(t), zero, exp((theta(0) + u(t)) / 2), true);
  } else if (model == "crossed") {
    DATA_IVECTOR(first);
    DATA_IVECTOR(second);
    int levels = u.size() / 2;
    for (int j = 0; j < u.size(); j++)
      log_density += dnorm(u(j), zero, exp(theta(1 + j / levels)), true);
    for (int i = 0; i < n; i++)
      log_density += dpois(y(i), exp(theta(0) + u(first(i)) + u(levels + second(i))), true);
  } else if (model == "field") {
    // A proper conditional autoregression, with precision tau (kappa I + graph Laplacian).
    // Its determinant's factor in kappa is left out, since no latent is involved.
    DATA_IVECTOR(first);
    DATA_IVECTOR(second);
    Type tau = exp(theta(1)), kappa = exp(theta(2));
    log_density += n * theta(1) / 2 - tau * kappa * (u * u).sum() / 2;
    for (int k = 0; k < first.size(); k++) {
      Type difference = u(first(k)) - u(second(k));
      log_density -= tau * difference * difference / 2;
    }
    for (int i = 0; i < n; i++) log_density += dpois(y(i), exp(theta(0) + u(i)), true);
  } else if (model == "bym2") {
    // u is (independent, spatial, intercept). The first spatial value anchors the field.
    DATA_IVECTOR(first);
    DATA_IVECTOR(second);
    DATA_VECTOR(exposure);
    DATA_SCALAR(scaling);
    Type sigma = exp(theta(0)), rho = invlogit(theta(1));
    log_density += dnorm(u(2 * n), zero, one, true) + dnorm(u(n), zero, one, true);
    for (int k = 0; k < first.size(); k++) {
      Type difference = u(n + first(k)) - u(n + second(k));
      log_density -= difference * difference / 2;
    }
    for (int i = 0; i < n; i++) {
      Type effect = sigma * (sqrt(one - rho) * u(i) + sqrt(rho / scaling) * u(n + i));
      log_density += dnorm(u(i), zero, one, true);
      log_density += dpois(y(i), exposure(i) * exp(u(2 * n) + effect), true);
    }
  }
  return -log_density;
}
