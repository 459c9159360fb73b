functions {
  vector rhs(real t, vector z, real alpha, real beta, real gamma, real delta) {
    return [(alpha - beta * z[2]) * z[1], (delta * z[1] - gamma) * z[2]]';
  }
}
data {
  int N;
  array[N] real ts;
  vector[2] y_init;
  array[N] vector[2] y;
}
parameters {
  real<lower=0> alpha, beta, gamma, delta;
  vector<lower=0>[2] z0, sigma;
}
model {
  array[N] vector[2] z = ode_rk45(rhs, z0, 0, ts, alpha, beta, gamma, delta);
  [alpha, gamma] ~ normal(1, 0.5);
  [beta, delta] ~ normal(0.05, 0.05);
  z0 ~ lognormal(log(10), 1);
  sigma ~ lognormal(-1, 1);
  y_init ~ lognormal(log(z0), sigma);
  for (k in 1:2) {
    y[:, k] ~ lognormal(log(z[:, k]), sigma[k]);
  }
}
