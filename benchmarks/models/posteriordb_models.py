"""Models of posteriordb's posteriors in NumPyro. Each function has its model's name and takes its data."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro import sample
from numpyro.distributions import constraints


def sample_flat(name, support=constraints.real, shape=()):
    return sample(name, dist.ImproperUniform(support, (), shape))


def arK(y, K):
    alpha, beta = sample("alpha", dist.Normal(0, 10)), sample("beta", dist.Normal(0, 10).expand([K]))
    lags = jnp.stack([y[K - k - 1 : len(y) - k - 1] for k in range(K)], axis=1)
    sample("y", dist.Normal(alpha + lags @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y[K:])


def arma11(y):
    mu, phi = sample("mu", dist.Normal(0, 10)), sample("phi", dist.Normal(0, 2))
    theta, sigma = sample("theta", dist.Normal(0, 2)), sample("sigma", dist.HalfCauchy(2.5))

    def step(state, value):
        prediction = mu + phi * state[0] + theta * state[1]
        return (value, value - prediction), prediction

    sample("y", dist.Normal(jax.lax.scan(step, (mu, 0.0), y)[1], sigma), obs=y)


def garch11(y, sigma1):
    mu, alpha0 = sample_flat("mu"), sample_flat("alpha0", constraints.positive)
    alpha1 = sample("alpha1", dist.Uniform(0, 1))
    beta1 = sample_flat("beta1", constraints.interval(0, 1 - alpha1))

    def step(variance, value):
        return alpha0 + alpha1 * (value - mu) ** 2 + beta1 * variance, variance

    sample("y", dist.Normal(mu, jnp.sqrt(jax.lax.scan(step, sigma1**2, y)[1])), obs=y)


def sample_kernel(x):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    return alpha**2 * jnp.exp(-(((x[:, None] - x) / rho) ** 2) / 2)


def gp_regr(x, y):
    covariance = sample_kernel(x) + sample("sigma", dist.HalfNormal(1)) * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)


def gp_pois_regr(x, k):
    factor = jnp.linalg.cholesky(sample_kernel(x) + 1e-10 * jnp.eye(len(x)))
    f = numpyro.deterministic("f", factor @ sample("f_tilde", dist.Normal().expand([len(x)])))
    sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def eight_schools_centered(y, sigma):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", len(y)):
        sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau)), sigma), obs=y)


def eight_schools_noncentered(y, sigma):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", len(y)):
        theta = numpyro.deterministic("theta", mu + tau * sample("theta_trans", dist.Normal()))
        sample("y", dist.Normal(theta, sigma), obs=y)


def lotka_volterra(ts, y_init, y):
    theta = sample("theta", dist.TruncatedNormal(np.tile([1, 0.05], 2), np.tile([0.5, 0.05], 2), low=0))
    z_init = sample("z_init", dist.LogNormal(np.log(10), 1).expand([2]))
    sigma = sample("sigma", dist.LogNormal(-1, 1).expand([2]))

    def compute_rates(z, t, theta):
        return jnp.stack([theta[0] - theta[1] * z[1], theta[3] * z[0] - theta[2]]) * z

    z = odeint(compute_rates, z_init, jnp.append(0.0, ts), theta, rtol=1e-6, atol=1e-5, mxstep=500)
    sample("y", dist.LogNormal(jnp.log(z), sigma), obs=jnp.vstack([y_init, y]))


def low_dim_gauss_mix(y):
    mu = sample_flat("mu", constraints.ordered_vector, (2,))
    numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma, theta = sample("sigma", dist.HalfNormal(2).expand([2])), sample("theta", dist.Beta(5, 5))
    sample(
        "y",
        dist.MixtureSameFamily(dist.Categorical(jnp.stack([theta, 1 - theta])), dist.Normal(mu, sigma)),
        obs=y,
    )


def hmm_example(y):
    transitions = jnp.stack([sample(name, dist.Dirichlet(np.ones(2))) for name in ("theta1", "theta2")])
    mu = sample_flat("mu", constraints.positive_ordered_vector, (2,))
    numpyro.factor("mu_prior", dist.Normal(np.array([3.0, 10.0]), 1).log_prob(mu).sum())
    emissions = dist.Normal(mu, 1).log_prob(y[:, None])

    def step(forward, emission):
        return jax.nn.logsumexp(forward[:, None] + jnp.log(transitions), axis=0) + emission, None

    numpyro.factor("y", jax.nn.logsumexp(jax.lax.scan(step, emissions[0], emissions[1:])[0]))


def dogs(y):
    beta = sample("beta", dist.Normal(0, 100).expand([3]))
    shocks = jnp.cumsum(y, axis=1) - y
    avoidances = jnp.arange(y.shape[1]) - shocks
    sample("y", dist.Bernoulli(logits=beta[0] + beta[1] * avoidances + beta[2] * shocks), obs=y)


def M0_model(y):
    omega, p = sample("omega", dist.Uniform(0, 1)), sample("p", dist.Uniform(0, 1))
    with numpyro.plate("animals", len(y)):
        is_present = sample("is_present", dist.Bernoulli(omega), infer={"enumerate": "parallel"})
        sample("captures", dist.Binomial(y.shape[1], jnp.where(is_present, p, 1e-100)), obs=y.sum(axis=1))


def sample_regression(y, columns):
    beta, sigma = sample_flat("beta", shape=(len(columns) + 1,)), sample_flat("sigma", constraints.positive)
    sample("y", dist.Normal(beta[0] + jnp.stack(columns, axis=1) @ beta[1:], sigma), obs=y)


def mesquite(weight, diam1, diam2, canopy_height, total_height, density, group):
    sample_regression(weight, [diam1, diam2, canopy_height, total_height, density, group])


def logmesquite(weight, diam1, diam2, canopy_height, total_height, density, group):
    columns = map(jnp.log, (diam1, diam2, canopy_height, total_height, density))
    sample_regression(jnp.log(weight), [*columns, group])


def kelly(x, x_error, y, y_error, upper):
    """Not of posteriordb: the regression with upper limits of the case `kelly`, with its true values."""
    alpha, beta, mu = (sample(name, dist.Normal(0, 5)) for name in ("alpha", "beta", "mu"))
    scatter, tau = sample("scatter", dist.HalfNormal(2)), sample("tau", dist.HalfNormal(3))
    with numpyro.plate("rows", len(x)):
        x_true = sample("x_true", dist.Normal(mu, tau))
        y_true = sample("y_true", dist.Normal(alpha + beta * x_true, scatter))
        sample("x", dist.Normal(x_true, x_error), obs=x)
        sample("y", dist.LeftCensoredDistribution(dist.Normal(y_true, y_error), upper == 1), obs=y)
